#!/bin/sh
# The emergency hook. It says what the boot lacks.

if [ -e /tmp/srp.refused ]; then
	vwarn </tmp/srp.refused
elif [ ! -e /tmp/srp.attached ]; then
	warn "srpinit has not attached the SRP disks. Its messages above say why. \"srp-attach\" tries again."
else
	warn "srpinit has attached the SRP disks. Check root=, and the words for multipath, LVM and LUKS."
	srpinit status 2>&1 | vwarn
fi
