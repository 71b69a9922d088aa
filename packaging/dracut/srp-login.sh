#!/bin/sh
# A job of the initqueue, which repeats it. It keeps one login running until one has succeeded.
#
# The login is in the background, so that the queue's other jobs and rd.retry go on while a target is late.
# Under systemd, a daemon that it starts stays in the queue's control group. That unit has KillMode=process, so its end
# leaves the daemon running.

if [ -e /tmp/srp.wanted ] && [ ! -e /tmp/srp.attached ] && [ ! -e /tmp/srp.trying ]; then
	: >/tmp/srp.trying
	(
		srp-attach || sleep 5 # so that an error that comes at once stays readable
		rm /tmp/srp.trying
	) </dev/null >&2 &
fi
