# shellcheck shell=bash
# Starts and stops QEMU, and runs commands in the guest.

# These only save time under emulation. With norandmaps, QEMU can reuse the code that it has translated for a program.
FASTER='mitigations=off norandmaps cryptomgr.notests apparmor=0 audit=0 fbcon=map:1 nowatchdog no_timer_check'

hardware() { # What is always there. Tests plug USB devices into "usb.0", and PCI devices into "spare1" to "spare4".
  echo "-device intel-iommu,intremap=on,caching-mode=on
    -device virtio-blk-pci,drive=guest-root -drive if=none,id=guest-root,file=disk.img,format=raw,cache=unsafe
    -device vhost-user-fs-pci,chardev=files,tag=machine -chardev socket,id=files,path=files.sock
    -device virtio-net-pci,netdev=tap,romfile= -netdev tap,id=tap,ifname=lab0,script=no,downscript=no
    -device qemu-xhci,id=usb
    -device intel-hda -device hda-duplex,audiodev=silence -audiodev none,id=silence
    -device virtio-gpu-pci
    -device pcie-root-port,id=nic-slot,chassis=5 -device igb,id=nic,bus=nic-slot,netdev=wire,romfile=
    -netdev hubport,id=wire,hubid=0
    -device virtio-rng-pci"
  for slot in 1 2 3 4; do echo "-device pcie-root-port,id=spare$slot,chassis=$slot"; done
}

run_qemu() { # In the cluster's network namespace or in an empty one, and in a process group of its own.
  cd "$STATE" || exit
  ip tuntap add lab0 mode tap
  trap 'ip link delete lab0; kill 0' EXIT
  ip address add "$GATEWAY/24" dev lab0
  ip link set lab0 up
  ip route add "$PODS" via "$ADDRESS"
  from_suite libexec/virtiofsd --shared-dir=/ --readonly --sandbox=none --socket-path=files.sock \
    --cache=always --inode-file-handles=prefer --no-announce-submounts --rlimit-nofile=0 &
  until [ -S files.sock ]; do kill -0 $!; sleep 0.05; done
  # init_on_alloc: QEMU does not see the file server fill a page, and could run the code that the page held before.
  # shellcheck disable=SC2046 # The hardware is a list of words.
  from_suite bin/qemu-system-x86_64 -nodefaults -display none -pidfile qemu.pid \
    -L "$PROGRAMS/suite/usr/share/qemu" -L "$PROGRAMS/suite/usr/share/seabios" \
    -machine q35,memory-backend=memory -object "memory-backend-memfd,id=memory,size=${MEMORY:-3G}" \
    -accel tcg -smp "${CPUS:-2}" -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+svm,+npt \
    -kernel "$PROGRAMS/kernel" -initrd "$PROGRAMS/initrd.cpio" -serial file:log/console.log \
    -append "console=ttyS0 quiet intel_iommu=on init_on_alloc=1 $FASTER" \
    -qmp unix:qmp.sock,server=on,wait=off -monitor unix:monitor.sock,server=on,wait=off $(hardware)
}

qemu_pid() { # A stale number may be another process's by now, so check.
  local pid
  pid=$(cat "$STATE/qemu.pid" 2>/dev/null) && [ "/proc/$pid/cwd" -ef "$STATE" ] && echo "$pid"
}

running_pid() { qemu_pid || fail "the guest is not running in $STATE; run 'labvm up' first"; }

boots() { grep -as '^labvm: ready' "$STATE/log/console.log" | wc -l || true; }

await_boot() { # NUMBER PID: until the guest has booted that many times, while that process lives
  local deadline=$((SECONDS + 400))
  until (($(boots) >= $1)); do
    if ((SECONDS > deadline)) || ! kill -0 "$2" 2>/dev/null || grep -qs 'Kernel panic' "$STATE/log/console.log"; then
      tail -n 15 "$STATE"/log/*.log >&2
      fail "the guest did not boot"
    fi
    sleep 0.2
  done
}

up() { # Leaves a trap that takes the guest down when the script ends, however it ends.
  local network=(unshare --net)
  check_vm_requirements
  [ -z "${JOIN:-}" ] || network=(nsenter --net --target "$(NODE=node-1 "${SELF%/*}/realnode" pid)")
  install_all
  mkdir -m 700 "$STATE" 2>/dev/null || fail "$STATE exists; run 'labvm down', or set LABVM to another folder"
  touch "$STATE/is-labvm"
  trap down EXIT
  mkdir "$STATE/log"
  write_disk
  setsid "${network[@]}" "$SELF" _qemu </dev/null >"$STATE/log/qemu.log" 2>&1 &
  echo $! >"$STATE/group.pid"
  await_boot 1 $!
  disown
}

guest_ssh() { # ARGUMENT...: All commands share one connection, since making one takes the guest a second or two.
  nsenter --net --target "$(running_pid)" ssh -F /dev/null -i "$STATE/key" -oBatchMode=yes -oLogLevel=error \
    -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oKexAlgorithms=curve25519-sha256 \
    -oConnectTimeout=60 -oServerAliveInterval=30 -oControlMaster=auto "-oControlPath=$STATE/ssh.sock" \
    -oControlPersist=yes "root@$ADDRESS" "$@"
}

disconnect() { [ ! -S "$STATE/ssh.sock" ] || ssh -F /dev/null -S "$STATE/ssh.sock" -O exit guest 2>/dev/null || true; }

run_in_guest() {
  running_pid >/dev/null
  guest_ssh -- ". /labvm/environment && cd ${PWD@Q} && exec ${*@Q}"
}

reset_guest() {
  local pid before
  pid=$(running_pid) before=$(boots)
  disconnect
  python3 -c 'import socket, sys
with socket.socket(socket.AF_UNIX) as monitor:
    monitor.connect(sys.argv[1])
    monitor.sendall(b"system_reset\n")
    monitor.shutdown(socket.SHUT_WR)
    monitor.makefile("rb").read()' "$STATE/monitor.sock"
  await_boot $((before + 1)) "$pid"
}

down() {
  [ -e "$STATE/is-labvm" ] || return 0
  trap '' INT TERM HUP PIPE # A second Ctrl-C must not leave half a guest.
  local group pid
  disconnect
  ! pid=$(qemu_pid) || kill -KILL "$pid" # A QEMU that hangs would ignore SIGTERM.
  if group=$(cat "$STATE/group.pid" 2>/dev/null) && [ "/proc/$group/cwd" -ef "$STATE" ]; then
    kill -- "-$group" 2>/dev/null || true
    while [ -e "/proc/$group/cwd" ] || qemu_pid >/dev/null; do sleep 0.05; done
  fi
  rm -rf "$STATE"
}
