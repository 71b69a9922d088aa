#!/bin/sh
# A systemd generator. systemd would take root=ib_srp: for the name of a device, so this mounts /dev/root instead.
# shellcheck disable=SC1091

command -v getarg >/dev/null || . /lib/dracut-lib.sh
case $(getarg root=) in
ib_srp:*) ;;
*) exit 0 ;;
esac

units=$2 # the directory that overrides those of other generators
mode=ro
if getargbool 0 rw; then mode=rw; fi
flags=$(getarg rootflags=)

mkdir -p "$units/initrd-root-fs.target.requires"
ln -sf ../sysroot.mount "$units/initrd-root-fs.target.requires/sysroot.mount"
cat >"$units/sysroot.mount" <<END
[Unit]
Requires=systemd-fsck-root.service
After=systemd-fsck-root.service
Before=initrd-root-fs.target

[Mount]
What=/dev/root
Where=/sysroot
Type=$(getarg rootfstype=)
Options=$mode${flags:+,$flags}
END
cat >"$units/systemd-fsck-root.service" <<END
[Unit]
Description=File System Check on the SRP root
DefaultDependencies=no
After=dracut-initqueue.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/lib/systemd/systemd-fsck /dev/root
TimeoutSec=infinity
END
