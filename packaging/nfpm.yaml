# The Debian package and the RPM. packaging/build sets the variables, and puts what it generates in $BUILT.
name: srpinit
arch: ${ARCH}
version: ${VERSION}
version_schema: none
maintainer: ${MAINTAINER}
section: admin
priority: optional
license: BSD-3-Clause
description: |-
  SCSI RDMA Protocol (SRP) initiator
  srpinit discovers SRP targets, logs in, and turns their LUNs into disks and
  mounts. It hands sessions on InfiniBand and RoCE adapters to the kernel, and
  speaks RoCEv2 itself on plain Ethernet.
recommends: [kmod]
umask: 0o022

contents:
  - {dst: /usr/bin/srpinit, src: "${BUILT}/srpinit", expand: true}
  - {dst: /usr/bin/srpinit-initramfs, src: packaging/initramfs, file_info: {mode: 0o755}}
  - {dst: /etc/srpinit, type: dir}
  - {dst: /usr/lib/dracut/modules.d/95srpinit, type: dir}
  - {dst: /usr/lib/dracut/modules.d/95srpinit/, src: packaging/dracut/*.sh, file_info: {mode: 0o755}}
  - {dst: /usr/share/srpinit, type: dir}
  - {dst: /usr/share/srpinit/skeleton.cpio, src: "${BUILT}/skeleton.cpio", expand: true, file_info: &plain {mode: 0o644}}
  - {dst: /usr/share/srpinit/monitoring, type: dir}
  - {dst: /usr/share/srpinit/monitoring/, src: packaging/monitoring/alerts.yml, file_info: *plain}
  - {dst: /usr/share/srpinit/monitoring/, src: packaging/monitoring/dashboard.json, file_info: *plain}
  - {dst: /usr/share/doc/srpinit, type: dir}
  - {dst: /usr/share/doc/srpinit/, src: README.md, file_info: *plain}
  - {dst: /usr/share/doc/srpinit/docs, type: dir}
  - {dst: /usr/share/doc/srpinit/docs/, src: docs/*.md, file_info: *plain}
  - {dst: /usr/share/doc/srpinit/examples, type: dir}
  - {dst: /usr/share/doc/srpinit/examples/config.yaml, src: packaging/config.example.yaml, file_info: *plain}
  - {dst: /usr/share/man/man5/, src: "${BUILT}/man/man5/*", expand: true}
  - {dst: /usr/share/man/man8/, src: "${BUILT}/man/man8/*", expand: true}
  - {dst: /usr/share/bash-completion/completions/srpinit, src: "${BUILT}/completion.bash", expand: true}
  - {dst: /usr/share/fish/vendor_completions.d/srpinit.fish, src: "${BUILT}/completion.fish", expand: true}
  - {dst: /usr/share/initramfs-tools/hooks/srpinit, src: packaging/initramfs-tools/hook, file_info: &script {mode: 0o755}}
  - {dst: /usr/share/initramfs-tools/scripts/init-premount/srpinit, src: packaging/initramfs-tools/init-premount, file_info: *script}
  - {dst: /usr/share/initramfs-tools/scripts/local-bottom/srpinit, src: packaging/initramfs-tools/local-bottom, file_info: *script}

  - {packager: deb, dst: /lib/systemd/system/, src: packaging/*.service, file_info: *plain}
  - {packager: deb, dst: /lib/systemd/system-generators/, src: packaging/srpinit-generator, file_info: {mode: 0o755}}
  - {packager: deb, dst: /lib/udev/rules.d/, src: packaging/udev/*.rules, file_info: *plain}
  - {packager: deb, dst: /usr/share/zsh/vendor-completions/_srpinit, src: "${BUILT}/completion.zsh", expand: true}
  - {packager: deb, dst: /usr/share/doc/srpinit/copyright, src: LICENSE, file_info: *plain}
  - {packager: deb, dst: /usr/share/doc/srpinit/changelog.gz, src: "${BUILT}/changelog.gz", expand: true}
  - {packager: deb, dst: /usr/share/lintian/overrides/srpinit, src: packaging/deb/lintian-overrides, file_info: *plain}

  - {packager: rpm, dst: /usr/lib/systemd/system/, src: packaging/*.service, file_info: *plain}
  - {packager: rpm, dst: /usr/lib/systemd/system-generators/, src: packaging/srpinit-generator, file_info: {mode: 0o755}}
  - {packager: rpm, dst: /usr/lib/udev/rules.d/, src: packaging/udev/*.rules, file_info: *plain}
  - {packager: rpm, dst: /usr/share/zsh/site-functions/_srpinit, src: "${BUILT}/completion.zsh", expand: true}
  - {packager: rpm, dst: /usr/share/licenses/srpinit, type: dir}
  - {packager: rpm, dst: /usr/share/licenses/srpinit/LICENSE, src: LICENSE, type: license, file_info: *plain}

overrides:
  deb:
    suggests: [cpio, multipath-tools, srpinit-verbs]
    scripts: {postinstall: packaging/deb/postinst, postremove: packaging/deb/postrm}
  rpm:
    suggests: [cpio, device-mapper-multipath, srpinit-verbs]
    scripts: {postinstall: packaging/rpm/post, postremove: packaging/rpm/postun}

rpm:
  buildhost: localhost
