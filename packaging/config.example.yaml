# An example config file for srpinit. srpinit.yaml(5) describes every key.
# Copy it to /etc/srpinit/config.yaml, edit it, and check it with `srpinit up --dry-run`.

timeout: 90s                      # how long `up` waits for all targets and mounts
multipath: auto                   # auto, required or off: whether `up` asks multipathd for a map

targets:
  # An InfiniBand target. `srpinit list` shows its IOC GUID. srpinit logs in on every path to it.
  - name: scratch
    address: 0002c90300a1b2c0
    paths: 2                      # `up` waits for this many working paths, and fails with fewer

  # An Ethernet (RoCEv2) target, as HOST:PORT with its RDMA-CM port. Each address is one path.
  - name: archive
    address:
      - 192.0.2.2:5555
      - "[2001:db8::2]:5555"
    luns: [0, 1]                  # attach only these LUNs
    read_only: true
    optional: true                # `up` succeeds without this target

mounts:
  - source: WWID=naa.60014055b1ab00100000000000000000    # `srpinit status` shows the WWIDs
    path: /mnt/scratch
    type: ext4
    options: noatime

  # Partition 1 of LUN 1 of the target "archive". UUID=, LABEL=, PARTUUID= and PARTLABEL= also work.
  - source: archive/1-part1
    path: /mnt/scratch/archive
    optional: true

  # A logical volume whose group is in a LUKS container on LUN 2, with a check before the mount.
  # - source: /dev/vault/data
  #   path: /mnt/vault
  #   luks: scratch/2
  #   key_file: /etc/srpinit/vault.key
  #   fsck: true

# On InfiniBand, rules make srpinit scan the fabric and log in to every service that they allow.
# allow:
#   - ioc_guid: 0002c90300a1b2d0
#     queue_size: 128
# deny:
#   - pkey: 7fff
# rules: /etc/srp_daemon.conf     # with this file, a service that matches no rule is allowed
