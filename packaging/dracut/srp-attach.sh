#!/bin/sh
# srp-attach makes one attempt to attach the SRP disks. The initqueue runs it, and so may a person in dracut's shell.
# shellcheck disable=SC1091

. /lib/dracut-lib.sh
srpinit boot --login-only --cmdline "$(getcmdline)" || exit

# For root=ib_srp:, the login has found the one file system on the LUN.
if [ -e /run/srpinit/boot-root.uuid ]; then
	ln -sf "/dev/disk/by-uuid/$(cat /run/srpinit/boot-root.uuid)" /dev/root
fi
: >/tmp/srp.attached
