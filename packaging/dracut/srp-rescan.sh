#!/bin/sh
# The pre-mount hook. The multipath maps exist by now, so the paths in them can get the timers for a fast failover.

if [ -e /tmp/srp.attached ]; then srpinit rescan --set timeout=10s >/dev/null; fi
