version: 1
timeout: 45s
log_level: debug
via: mlx5_0:1
initiator_guid: 0002c90300000011
initiator_ext: target-guid
rules: full.rules
metrics: 127.0.0.1:9479
mad: {timeout: 101ms, max_timeout: 2s, attempts: 5, transfer_timeout: 41s, max_message: 4MiB}
sa: {outstanding: 8, timeout: 11s}
discovery: {method: nodes, rescan: 2m}
cm: {timeout: 300ms, attempts: 9}
path: {mtu: 2048, timeout: 31s, ack_timeout: 70ms, retry_count: 6, rnr_retry_count: 4}
login: {attempts: 10, backoff: 260ms}
message_size: 4096
immediate_data: false
queue_depth: 64
max_transfer: 512k
command_timeout: 61s
write_through: true
recovery: {limit: 11m, silence: 3s, keepalive: 4s, packet_lifetime: 6s, abort_timeout: 7s, lun_reset: true}
buffers: 8MiB
run_dir: /run/other
kernel:
  login_timeout: 16s
  reconnect_delay: 7
  fast_io_fail_tmo: 20s
  dev_loss_tmo: off
  allow_ext_sg: 1
  ch_count: 2
  cmd_sg_entries: 200
  comp_vector: 3
  max_cmd_per_lun: 31
  max_it_iu_size: 2048
  max_sect: 256
  queue_size: 100
  sg_tablesize: 201
  target_can_queue: 50
  tl_retry_count: 5
targets:
  - name: scratch
    address:
      - 192.0.2.2:5555
      - "[fe80::2%eth0]:5555"
      - storage.example:5555
    frontend: socket
    socket: /run/scratch.sock
    luns: [0, 1]
    id_ext: 0x10
    pkey: 8001
    io_class: ff00
    read_only: true
    optional: true
  - name: fabric-1
    frontend: kernel
    address:
      - 0x505400FFFE000002
      - 5054:00ff:fe00:0102
      - id_ext=1,ioc_guid=2,dgid=fe800000000000000002c90300000005,pkey=ffff,service_id=3,initiator_ext=4,queue_size=8
      - id_ext=1,ioc_guid=2,src=192.0.2.1,dest=192.0.2.2:5555,io_class=0100
      - ib_srp:fe800000000000000002c90300000011:5:0002c90300000011:fe800000000000000002c90300000005:ffff:3:1:1:2
mounts:
  - source: fabric-1/1-part2
    path: /mnt/données du labo
    type: ext4
    options: [noatime, ro]
    optional: true
  - {source: WWID=naa.60014055b1ab00100000000000000000-part1, path: /mnt/a, options: "nofail,_netdev"}
  - {source: UUID=0a3407de-014b-458b-b5c1-848e92a327a3, path: /mnt/b}
  - {source: LABEL=été 1, path: /mnt/c}
  - {source: PARTUUID=5b1ab001-01, path: /mnt/d}
  - {source: PARTLABEL=data, path: /mnt/e}
deny:
  - pkey: 7fff
allow:
  - id_ext: 1
    ioc_guid: 0002c90300a1b2c0
    service_id: 3
    dgid: fe800000000000000002c90300000005
    pkey: ffff
    queue_size: 128
  - all
