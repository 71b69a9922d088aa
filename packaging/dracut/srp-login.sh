#!/bin/sh
# A job of the initqueue, which repeats it. It keeps one login running until one has succeeded.
#
# The login is in the background, so that the queue's other jobs and rd.retry go on while a target is late.
# Under systemd, a daemon that it starts stays in the queue's control group. That unit has KillMode=process, so its end
# leaves the daemon running.

if [ -e /tmp/srp.wanted ] && [ ! -e /tmp/srp.attached ] && [ ! -e /tmp/srp.trying ]; then
	: >/tmp/srp.trying
	(
		if srpinit boot --login-only --cmdline "$(getcmdline)"; then
			# For root=ib_srp:, the login has found the one file system on the LUN.
			if [ -e /run/srpinit/boot-root.uuid ]; then
				ln -sf "/dev/disk/by-uuid/$(cat /run/srpinit/boot-root.uuid)" /dev/root
			fi
			: >/tmp/srp.attached
		else
			sleep 5 # so that an error that comes at once stays readable
		fi
		rm /tmp/srp.trying
	) </dev/null >&2 &
fi
