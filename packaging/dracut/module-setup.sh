#!/bin/bash
# The dracut module that attaches the SRP disks of the root file system. dracut sources this file.
# shellcheck disable=SC2154 # dracut sets the variables

# The system's config.yaml stays out of the image, as its targets would hold up the boot.
srpinit_config=/etc/srpinit/boot.yaml

# srpinit_is_disk reports whether the block device MAJOR:MINOR is an SRP disk.
srpinit_is_disk() {
	local path driver
	path=$(realpath "/sys/dev/block/$1")
	if [[ $path =~ /(host[0-9]+)/ ]]; then
		driver=/sys/class/scsi_host/${BASH_REMATCH[1]}/proc_name
		[[ -e $driver && $(<"$driver") == ib_srp ]]
	else
		[[ $path =~ /(ublkb|nbd)[0-9]+$ ]] &&
			[[ $(srpinit status --config /dev/null --json 2>/dev/null) == *"\"/dev/${path##*/}\""* ]]
	fi
}

# The module goes only into the images of a machine that asks for it, or cannot boot without it.
check() {
	require_binaries srpinit || return 1
	if [[ -e $dracutsysrootdir$srpinit_config ]]; then
		return 0
	elif [[ ! $dracutsysrootdir && -e /run/srpinit/boot-root.json ]]; then # this boot has needed it
		return 0
	elif [[ $hostonly || $mount_needs ]]; then
		for_each_host_dev_and_slaves srpinit_is_disk || return 255
	elif [[ $dracutsysrootdir ]] || ! check_block_and_slaves srpinit_is_disk "$(find_root_block_device)"; then
		return 255
	fi
}

# InfiniBand needs no network module, so one that is absent or omitted is no error.
depends() {
	echo rootfs-block
	[[ " $omit_dracutmodules " != *" network "* ]] || return 0
	if compgen -G "$dracutbasedir/modules.d/[0-9][0-9]network" >/dev/null; then echo network; fi
}

# This is for dracut --print-cmdline. The image gets no copy, which would outlive a change of the target.
cmdline() {
	local word words
	read -ra words </proc/cmdline
	for word in "${words[@]}"; do
		if [[ $word == srp.* || $word == netroot=ib_srp:* ]]; then printf ' %s' "$word"; fi
	done
}

installkernel() {
	instmods '=drivers/infiniband/hw'
	# The kernel command line chooses among these, so it does not matter which are loaded now.
	hostonly='' instmods ib_srp ib_umad ib_ipoib sd_mod ublk_drv nbd rdma_rxe crc32_generic
}

# srpinit_mend_multipath makes up for what the multipath module of Debian 12's dracut gets wrong.
srpinit_mend_multipath() {
	local plugin
	# It looks for these files under other names. Without them multipathd does not start, and a map has no partitions.
	for plugin in "$dracutsysrootdir"/usr/lib/multipath/*.so; do
		if [[ -e $plugin ]]; then inst_library "${plugin#"$dracutsysrootdir"}"; fi
	done
	inst_rules 56-dm-mpath.rules 56-dm-parts.rules 60-multipath.rules 60-kpartx.rules 68-del-part-nodes.rules
	# Its last hook would start multipathd again through the socket. That cancels the switch to the root.
	rm -f "$initdir$systemdsystemconfdir/sockets.target.wants/multipathd.socket"
}

# srpinit_install_config ends dracut if the file is broken, which keeps the old image.
srpinit_install_config() {
	local key value
	inst_simple $srpinit_config /etc/srpinit/config.yaml
	[[ ! $dracutsysrootdir ]] || return 0 # that system's programs may not run here
	if ! srpinit boot --login-only --dry-run --config $srpinit_config --cmdline '' >/dev/null; then
		dfatal "$srpinit_config would not boot."
		exit 1
	fi
	while read -r key value _; do
		if [[ $key == rules && -f $value ]]; then inst_simple "$value"; fi
	done < <(srpinit config show --config $srpinit_config)
}

# srpinit_install_binary ends dracut unless the binary is static, since the daemon of a root file system sees no /lib.
srpinit_install_binary() {
	local binary
	binary=$(find_binary srpinit)
	if ldd "$dracutsysrootdir$binary" &>/dev/null; then
		dfatal "$binary needs shared libraries. An initramfs takes only the static build."
		exit 1
	fi
	inst_binary "$binary"
}

install() {
	srpinit_install_binary
	if [[ -e $dracutsysrootdir$srpinit_config ]]; then srpinit_install_config; fi
	inst_rules 61-srpinit.rules
	# An adapter must have the name that the booted system gives it, as the record of a path has that name.
	inst_rules 60-rdma-persistent-naming.rules
	if dracut_module_included multipath; then srpinit_mend_multipath; fi

	inst_script "$moddir/srp-attach.sh" /sbin/srp-attach
	inst_hook cmdline 90 "$moddir/parse-srp.sh"
	inst_hook initqueue/settled 99 "$moddir/srp-login.sh" # after the network's job, which has the same number
	inst_hook pre-mount 90 "$moddir/srp-rescan.sh"
	inst_hook emergency 70 "$moddir/srp-explain.sh"
	# dracut refuses a netroot= that has no such program. It calls it for each interface, but the job needs no call.
	printf '#!/bin/sh\n' >"$initdir/sbin/ib_srproot"
	chmod 755 "$initdir/sbin/ib_srproot"
	if dracut_module_included systemd; then
		inst_script "$moddir/srp-generator.sh" "$systemdutildir/system-generators/dracut-srp-generator"
	fi
	dracut_need_initqueue
}
