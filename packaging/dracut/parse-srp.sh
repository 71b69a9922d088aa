#!/bin/sh
# The cmdline hook. It makes the boot wait for the SRP disks, if there is a target, and asks for the network they need.
# shellcheck disable=SC2154,SC2034 # dracut shares the variables

# With netroot=dhcp, dracut runs this hook again when the lease has come.
rm -f /tmp/srp.refused
mkdir -p /etc/cmdline.d
case $new_root_path in
ib_srp:*[!0-9A-Fa-fx:-]*) warn "DHCP has given a malformed ib_srp: root path." ;; # it must not add other words
ib_srp:*)
	if [ "$root" = dhcp ]; then
		warn "For an SRP root path from DHCP, write netroot=dhcp, and name the root as in root=UUID=."
	else
		echo "netroot=$new_root_path" >/etc/cmdline.d/90-srp-dhcp.conf
		rootok=1
	fi
	;;
esac

# srp_has_only_networkd reports whether the network module is systemd-networkd, which ignores rd.neednet and netroot=.
srp_has_only_networkd() { [ -e /lib/systemd/systemd-networkd ] && [ ! -e /lib/nm-lib.sh ] && [ ! -e /sbin/ifup ]; }

if srp_has_only_networkd && getarg netroot=dhcp; then
	warn "netroot=dhcp needs dracut's module network-manager or network-legacy. Add one, or write srp.target=."
fi

if ! srp_plan=$(srpinit boot --login-only --dry-run --json --cmdline "$(getcmdline)" 2>/dev/null); then
	# The root may be on another disk, so the boot goes on.
	srpinit boot --login-only --dry-run --cmdline "$(getcmdline)" >/tmp/srp.refused 2>&1
	vwarn </tmp/srp.refused
	return 0
fi
if strstr "$srp_plan" '"origin": "none"'; then
	echo 'srpinit has no target. If the root is on an SRP disk, add srp.target= to the kernel command line.' \
		>/tmp/srp.refused
	return 0
fi

: >/tmp/srp.wanted
echo '[ -e /tmp/srp.attached ]' >"$hookdir/initqueue/finished/srp.sh"

# dracut's own limit must outlast an attempt. Its default suits that of srp.timeout=, 90 s.
srp_timeout=${srp_plan#*'"timeout_seconds": '}
srp_timeout=${srp_timeout%%[!0-9]*}
if [ "$srp_timeout" -gt 90 ] && ! getarg rd.retry >/dev/null; then
	echo "rd.retry=$((2 * srp_timeout))" >/etc/cmdline.d/90-srp-retry.conf
fi

if strstr "$srp_plan" '"needs_ip": true'; then
	echo rd.neednet=1 >/etc/cmdline.d/90-srp.conf
	if [ ! -e /sbin/netroot ]; then
		warn "The SRP target needs IP, and the image has no network module. Install dracut-network, and rebuild the image."
	elif srp_has_only_networkd && ! getarg ip= >/dev/null; then
		warn "The SRP target needs IP. Add ip=dhcp, or another ip=, to the kernel command line."
	fi
fi

# Nothing else loads the driver of an interface such as ib0.
case " $(getargs ip=)" in
*[[:space:]:]ib[!f]*) modprobe ib_ipoib ;;
esac

case $root in
ib_srp:*)
	root=block:/dev/root
	rootok=1
	echo '[ -e /dev/root ]' >"$hookdir/initqueue/finished/srp-root.sh"
	;;
'') warn "The kernel command line has an SRP target, but no root=." ;;
esac
