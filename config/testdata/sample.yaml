timeout: 45s
initiator_ext: 0002000000001234
mad:
  attempts: 5
targets:
  - name: scratch
    address:
      - 192.0.2.2:5555
      - 505400e000000002
    luns: [0, 1]
    id_ext: 0x10
    pkey: 8001
mounts:
  - source: scratch/1-part2
    path: /mnt/données du labo
    options: noatime
  - source: LABEL=été 1
    path: /srv
    type: ext4
    optional: true
allow:
  - ioc_guid: 0002c90300a1b2c0
    queue_size: 128
