# The package srpinit-verbs, in both formats. packaging/build sets the variables, puts what it generates in $BUILT,
# and appends the dependencies.
name: srpinit-verbs
arch: ${ARCH}
version: ${VERSION}
version_schema: none
maintainer: ${MAINTAINER}
section: admin
priority: optional
license: BSD-3-Clause
description: |-
  SCSI RDMA Protocol (SRP) initiator with userspace sessions on RDMA adapters
  srpinit-verbs is srpinit built with rdma-core's libraries. It runs sessions
  on InfiniBand, RoCE and iWARP adapters without the kernel's ib_srp. This
  package makes srpinit's services use it.
umask: 0o022

contents:
  - {dst: /usr/bin/srpinit-verbs, src: "${BUILT}/srpinit-verbs", expand: true}
  - {dst: /usr/share/man/man8/srpinit-verbs.8.gz, src: srpinit.8.gz, type: symlink}

  - {packager: deb, dst: /lib/systemd/system, src: "${BUILT}/drop-ins", type: tree, expand: true}
  - {packager: deb, dst: /usr/share/doc/srpinit-verbs/copyright, src: LICENSE, file_info: &plain {mode: 0o644}}
  - {packager: deb, dst: /usr/share/doc/srpinit-verbs/changelog.gz, src: "${BUILT}/changelog.gz", expand: true}
  - {packager: deb, dst: /usr/share/lintian/overrides/srpinit-verbs, src: packaging/verbs/lintian-overrides, file_info: *plain}

  - {packager: rpm, dst: /usr/lib/systemd/system, src: "${BUILT}/drop-ins", type: tree, expand: true}
  - {packager: rpm, dst: /usr/share/licenses/srpinit-verbs, type: dir}
  - {packager: rpm, dst: /usr/share/licenses/srpinit-verbs/LICENSE, src: LICENSE, type: license, file_info: *plain}

scripts:
  postinstall: packaging/verbs/after-change
  preremove: packaging/verbs/before-removal
  postremove: packaging/verbs/after-change

rpm:
  buildhost: localhost
