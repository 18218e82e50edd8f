# shellcheck shell=bash
# Fills the cache with QEMU, the kernel and the guest's extra programs. Nothing is installed on the machine itself.
#
# suite/ holds the programs that run out here. guest/ is laid over the machine's files inside the guest.

# The guest loads these modules in every run. Unpacking one takes it longer than loading it, so they are unpacked here.
USUAL_MODULES=(xhci_pci ftdi_sio snd_usb_audio snd_hda_intel snd_hda_codec_generic virtio_gpu igb igbvf vivid vfio_pci
  vfio_iommu_type1 kvm_amd tun bridge veth)
BOOT_MODULES=(virtio_blk virtio_net virtiofs ext4 overlay)

missing_for_vm() {
  local pair
  [ "$(uname -m)" = x86_64 ] || echo "an amd64 machine: the guest runs this machine's own programs"
  for pair in ssh:openssh-client ssh-keygen:openssh-client mkfs.ext4:e2fsprogs xz:xz-utils apt-get:apt; do
    has "${pair%:*}" || echo "the program ${pair%:*}: install Debian's ${pair#*:}"
  done
  [ -c /dev/net/tun ] || echo "/dev/net/tun: load the kernel module tun"
  { installed "$PROGRAMS" && installed "$VERBS"; } || missing_debian_source "QEMU and the kernel"
}

check_vm_requirements() {
  require "$(missing_rights; missing_programs; missing_for_vm; hidden_folders)"
}

unpack_with_dependencies() { # FOLDER SUITE STATUS PACKAGE...: with the dependencies that dpkg's STATUS file lacks
  local dir=$1 work=$1.apt deb
  mkdir -p "$work"/{lists,archives}/partial "$dir"/usr/{bin,sbin,lib}
  ln -s usr/{bin,sbin,lib} "$dir/" # as in the machine's own root, which this folder may be laid over
  echo "deb [signed-by=$KEYRING] $(debian_mirror) $2 main" >"$work/sources.list"
  local apt=(apt-get -qq "-oDir::Etc::SourceList=$work/sources.list" -oDir::Etc::SourceParts=/nonexistent
    "-oDir::State::Lists=$work/lists" "-oDir::Cache=$work" "-oDir::State::status=$3" -oAPT::Sandbox::User=root
    -oDebug::NoLocking=true)
  { "${apt[@]}" update && "${apt[@]}" install --download-only --no-install-recommends "${@:4}"; } ||
    fail "apt could not fetch ${*:4} from Debian's $2"
  for deb in "$work"/archives/*.deb; do dpkg --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$dir"; done
  rm -rf "$work"
}

from_suite() { # PROGRAM ARGUMENT...: run a program of the newer suite, with that suite's libraries
  local libs=$PROGRAMS/suite/usr/lib/x86_64-linux-gnu
  QEMU_MODULE_DIR=$libs/qemu "$libs/ld-linux-x86-64.so.2" --library-path "$libs" "$PROGRAMS/suite/usr/$1" "${@:2}"
}

module_files() { # RELEASE MODULE...: their files and those of their dependencies, in the order of loading
  from_suite sbin/modprobe -C /dev/null -d "$PROGRAMS/suite" -S "$1" --show-depends -a "${@:2}" |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}'
}

install_all() {
  install_once "$PROGRAMS" install_vm
  install_once "$VERBS" install_verbs
}

install_vm() { # FOLDER
  local release
  unpack_with_dependencies "$1/suite" "$VM_SUITE" /dev/null \
    qemu-system-x86 virtiofsd linux-image-amd64 busybox-static kmod
  unpack_with_dependencies "$1/guest" "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" /var/lib/dpkg/status \
    udev kmod dropbear-bin
  find "$1/suite" -name 'vmlinuz*' -type f -exec cp {} "$1/kernel" \;
  release=$(ls "$1/suite/usr/lib/modules")
  from_suite sbin/depmod -b "$1/suite" "$release"
  module_files "$release" "${BOOT_MODULES[@]}" "${USUAL_MODULES[@]}" | xargs -d '\n' xz --decompress
  from_suite sbin/depmod -b "$1/suite" "$release"
  write_initrd "$release"
}

install_verbs() { # FOLDER: RDMA's test programs with all of their libraries, so that any pod can run them
  unpack_with_dependencies "$1/root" "$VM_SUITE" /dev/null ibverbs-utils ibverbs-providers rdmacm-utils
  cat >"$1/run" <<'RUN'
#!/bin/sh
# run PROGRAM ARGUMENT...
usr=${0%/*}/root/usr program=$1
libs=$usr/lib/x86_64-linux-gnu
shift
RDMAV_DRIVERS=rxe:siw exec "$libs/ld-linux-x86-64.so.2" --library-path "$libs:$libs/libibverbs" "$usr/bin/$program" "$@"
RUN
  chmod +x "$1/run"
}

write_initrd() { # RELEASE. Its /init lays the guest's disk over the machine's files, and starts /labvm/boot.sh.
  local dir=$PROGRAMS/initrd busybox=$PROGRAMS/suite/usr/bin/busybox module
  mkdir -p "$dir"/{bin,dev,machine,disk,root}
  cp "$busybox" "$dir/"
  module_files "$1" "${BOOT_MODULES[@]}" | while read -r module; do
    cp "$module" "$dir/"; echo "/${module##*/}"
  done >"$dir/modules"
  cat >"$dir/init" <<'INIT'
#!/busybox sh
/busybox --install -s /bin
for module in $(cat /modules); do insmod $module; done
mount -t devtmpfs dev /dev
mount -t virtiofs -o ro machine /machine
mount -t ext4 -o noinit_itable /dev/vda /disk
mount -t overlay -o lowerdir=/machine,upperdir=/disk/guest,workdir=/disk/work root /root
mount --bind /disk/lib /root/var/lib # containerd cannot keep its overlays on an overlay
mount --bind /disk/log /root/var/log
mount --move /dev /root/dev
exec switch_root /root /bin/bash /labvm/boot.sh
INIT
  chmod +x "$dir/init"
  (cd "$dir" && find . | "$busybox" cpio -o -H newc) >"$PROGRAMS/initrd.cpio"
}
