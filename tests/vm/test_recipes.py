"""The manual's recipes for a camera, a sound card and a GPU. Each node must answer a request of its own kind."""

import pytest

from tests.vm.installed import APIS, HOST, output_of, pod_with

# The request numbers and layouts are those of videodev2.h, asound.h and drm.h.
ASK_EACH_NODE = """
import ctypes, fcntl, os, struct

def ask(path, request, question):
    answer = bytearray(question)
    fcntl.ioctl(os.open(path, os.O_RDWR | os.O_NONBLOCK), request, answer)
    return answer

def text(field):
    return bytes(field).partition(b"\\0")[0].decode()

print("camera", text(ask("/dev/video0", 0x80685600, bytes(104))[:16]))  # VIDIOC_QUERYCAP
print("frame", len(set(os.read(os.open("/dev/video0", os.O_RDONLY), 4096))) > 1)
print("card", text(ask("/dev/snd/controlC0", 0x81785501, bytes(376))[24:40]))  # SNDRV_CTL_IOCTL_CARD_INFO
print("stream", struct.unpack_from("i", ask("/dev/snd/pcmC0D0c", 0x81204101, bytes(288)), 8)[0])  # PCM_IOCTL_INFO
print("sound", *sorted(os.listdir("/dev/snd")), os.environ["AUDIODRIVER"], os.path.ismount("/usr/share/alsa"))
name = ctypes.create_string_buffer(32)
ask("/dev/dri/renderD128", 0xC0406400, struct.pack("3i6Q", 0, 0, 0, 31, ctypes.addressof(name), 0, 0, 0, 0))
print("gpu", text(name), *os.listdir("/dev/dri"))  # DRM_IOCTL_VERSION
"""


@pytest.mark.parametrize("api", APIS)
def test_pod_uses_the_camera_the_sound_card_and_the_gpu(cluster, namespace, camera, api):
    resources = {"camera": 1, "capture": 1, "video": 4}
    for resource, count in resources.items():
        cluster.wait_allocatable(f"{HOST}/{resource}", count)

    assert output_of(namespace, pod_with(namespace, api, HOST, *resources, python=ASK_EACH_NODE)) == [
        "camera vivid",
        "frame True",
        "card HDA-Intel",
        "stream 1",  # SNDRV_PCM_STREAM_CAPTURE
        "sound controlC0 pcmC0D0c timer alsa True",
        "gpu virtio_gpu renderD128",
    ]
