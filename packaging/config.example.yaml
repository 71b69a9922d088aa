# Copy this to /etc/srpinit/config.yaml, and try it with `srpinit up --dry-run`.
timeout: 90s                      # one deadline for all that `up` waits for
multipath: auto                   # or required, or off: whether a mount asks multipathd for a map

targets:
  - name: scratch
    address: 192.0.2.2:5555       # any TARGET of `srpinit login`
  - name: archive
    address:                      # several paths
      - 192.0.2.4:5555
      - "[2001:db8::4]:5555"
    luns: [0, 1]
    read_only: true
    optional: true

mounts:
  - source: WWID=naa.60014055b1ab00100000000000000000
    path: /mnt/scratch
    type: ext4
    options: noatime
  - source: archive/1-part1       # or UUID=, LABEL=, PARTUUID=, PARTLABEL=
    path: /mnt/scratch/archive
    optional: true

# On InfiniBand, also log in to the services that these allow.
# allow:
#   - ioc_guid: 0002c90300a1b2c0
#     queue_size: 128
# deny:
#   - pkey: 7fff
# rules: /etc/srp_daemon.conf
