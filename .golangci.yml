version: "2"

run:
  build-tags: [lab]

formatters:
  enable: [gofumpt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/srpinit/srpinit]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard
  enable:
    - containedctx
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - exhaustive
    - forcetypeassert
    - gocritic
    - gocyclo
    - lll
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  exclusions:
    presets: [std-error-handling]
    rules:
      # It finds this in the pointer checks that cgo generates.
      - {path: connection/verbs/internal/rdma/, linters: [gocritic], text: dupSubExpr}
  settings:
    exhaustive:
      default-signifies-exhaustive: true
      # Wire codes are open sets: a peer may send any value.
      ignore-enum-types: internal/wire/
    gocyclo:
      min-complexity: 20
    lll:
      line-length: 120
      tab-width: 1
    nolintlint:
      require-explanation: true
      require-specific: true
    usetesting:
      context-background: false
    # Imports point down the layers of docs/architecture.md. Tests may reach up for the embedded target.
    depguard:
      rules:
        wire:
          files: ["**/internal/wire/**", "!**/wiretest/**", "!$test"]
          allow: [$gostd, github.com/srpinit/srpinit/internal/support/crc, github.com/srpinit/srpinit/internal/wire]
        mad:
          files: ["**/mad/**", "!$test"]
          list-mode: lax
          deny: &project
            - pkg: github.com/srpinit/srpinit/
              desc: it is not below this layer
          allow:
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/hexid
            - github.com/srpinit/srpinit/internal/linux/gidtable
            - github.com/srpinit/srpinit/internal/linux/sysfs
            - github.com/srpinit/srpinit/internal/wire/ib
            - github.com/srpinit/srpinit/mad
        connection:
          files: ["**/connection/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/aio
            - github.com/srpinit/srpinit/internal/support/bufpool
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/flowcontrol
            - github.com/srpinit/srpinit/internal/wire/ib
            - github.com/srpinit/srpinit/mad
        # The two transports do not know each other, and connection knows neither.
        roce:
          files: ["**/connection/*.go", "**/connection/roce/**", "!$test"]
          deny:
            - pkg: github.com/srpinit/srpinit/connection/verbs
              desc: it is another transport, and may need cgo
        verbs:
          files: ["**/connection/verbs/**", "!$test"]
          deny:
            - pkg: github.com/srpinit/srpinit/connection/roce
              desc: it is another transport
        verbs-internal:
          files: ["**/connection/verbs/internal/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/wire/ib
        ioc:
          files: ["**/ioc/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/fanout
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/mad
        login:
          files: ["**/login/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/fanout
            - github.com/srpinit/srpinit/internal/wire/ib
            - github.com/srpinit/srpinit/internal/wire/srp
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/mad
        initiator:
          files: ["**/internal/initiator/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/aio
            - github.com/srpinit/srpinit/internal/initiator/
            - github.com/srpinit/srpinit/internal/lunstat
            - github.com/srpinit/srpinit/internal/support/bufpool
            - github.com/srpinit/srpinit/internal/support/ctxtime
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/fanout
            - github.com/srpinit/srpinit/internal/wire$
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/login
        session:
          files: ["**/session/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/aio
            - github.com/srpinit/srpinit/internal/initiator/
            - github.com/srpinit/srpinit/internal/lunstat
            - github.com/srpinit/srpinit/internal/support/fanout
            - github.com/srpinit/srpinit/internal/wire/scsi
            - github.com/srpinit/srpinit/login
        root:
          files: ["${config-path}/*.go", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/advice
            - github.com/srpinit/srpinit/internal/backend/user$
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/inprocess
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        config:
          files: ["**/config/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/support/bytesize
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/hexid
            - github.com/srpinit/srpinit/internal/support/kernelargs
            - github.com/srpinit/srpinit/internal/support/lazyregexp
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        # The packages of internal/, from the bottom up. A name without $ also allows the packages beneath it.
        support:
          files: ["**/internal/support/**", "**/internal/aio/**", "**/internal/lunstat/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/support/lazyregexp
            - github.com/srpinit/srpinit/internal/wire
        linux:
          files: ["**/internal/linux/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire$
        target:
          files: ["**/internal/target/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/mad
        bench:
          files: ["**/internal/bench/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/aio
            - github.com/srpinit/srpinit/internal/bench
            - github.com/srpinit/srpinit/internal/support/
        volume:
          files: ["**/internal/volume/**", "**/internal/advice/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/support/
        errcode:
          files: ["**/internal/errcode/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/linux/blockdev
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        localport:
          files: ["**/internal/localport/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport/
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
        resolve:
          files: ["**/internal/resolve/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport$
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
        backend:
          files: ["**/internal/backend/*.go", "**/internal/backend/acl/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/linux/blockdev
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        user:
          files: ["**/internal/backend/user/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/acl
            - github.com/srpinit/srpinit/internal/backend/user/
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/localport$
            - github.com/srpinit/srpinit/internal/lunstat
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        ibsrp:
          files: ["**/internal/backend/kernel/ibsrp/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        kernel:
          files: ["**/internal/backend/kernel/*.go", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/acl
            - github.com/srpinit/srpinit/internal/backend/kernel/
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport$
            - github.com/srpinit/srpinit/internal/reservation
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
        probe:
          files: ["**/internal/doctor/probe/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/user$
            - github.com/srpinit/srpinit/internal/backend/user/trial
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/wire/
        frontend:
          files: ["**/internal/frontend/nbd/**", "**/internal/frontend/ublk/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/aio
            - github.com/srpinit/srpinit/internal/frontend/nbd
            - github.com/srpinit/srpinit/internal/frontend/ublk
            - github.com/srpinit/srpinit/internal/initiator/disk
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/support/
        socket:
          files: ["**/internal/frontend/socket/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/user$
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/frontend/nbd$
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        inprocess:
          files: ["**/internal/inprocess/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/backend
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        daemon-api:
          files: ["**/internal/daemon/api/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        daemon:
          files: ["**/internal/daemon/**", "!**/internal/daemon/client/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/user$
            - github.com/srpinit/srpinit/internal/daemon/api
            - github.com/srpinit/srpinit/internal/daemon/convert
            - github.com/srpinit/srpinit/internal/daemon/driver
            - github.com/srpinit/srpinit/internal/daemon/rundir
            - github.com/srpinit/srpinit/internal/doctor/probe
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/frontend/
            - github.com/srpinit/srpinit/internal/initiator/
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport$
            - github.com/srpinit/srpinit/internal/lunstat
            - github.com/srpinit/srpinit/internal/reservation
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
        daemon-client:
          files: ["**/internal/daemon/client/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection/verbs$
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/kernel/ibsrp
            - github.com/srpinit/srpinit/internal/daemon/
            - github.com/srpinit/srpinit/internal/doctor/probe
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/frontend/
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport$
            - github.com/srpinit/srpinit/internal/reservation
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire
        attach:
          files: ["**/internal/attach/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/backend
            - github.com/srpinit/srpinit/internal/daemon/client
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/initiator/
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport
            - github.com/srpinit/srpinit/internal/reservation
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
        health:
          files: ["**/internal/health/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/kernel$
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/frontend/nbd$
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/internal/wire
        reservation:
          files: ["**/internal/reservation/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/initiator/disk
            - github.com/srpinit/srpinit/internal/linux/flock
            - github.com/srpinit/srpinit/internal/reservation
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire/
        stats:
          files: ["**/internal/stats/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/health
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire$
        report:
          files: ["**/internal/report/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/internal/daemon/rundir
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/wire$
        doctor:
          files: ["**/internal/doctor/*.go", "**/internal/doctor/identity/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/connection
            - github.com/srpinit/srpinit/internal/attach
            - github.com/srpinit/srpinit/internal/backend
            - github.com/srpinit/srpinit/internal/doctor/probe
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/health
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
            - github.com/srpinit/srpinit/internal/initiator/
        up:
          files: ["**/internal/up/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/internal/advice
            - github.com/srpinit/srpinit/internal/attach
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/backend/kernel$
            - github.com/srpinit/srpinit/internal/doctor/identity
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/health
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/resolve
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/internal/wire
            - github.com/srpinit/srpinit/ioc
        boot:
          files: ["**/internal/boot/**", "**/internal/metrics/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/config
            - github.com/srpinit/srpinit/internal/advice
            - github.com/srpinit/srpinit/internal/backend$
            - github.com/srpinit/srpinit/internal/errcode
            - github.com/srpinit/srpinit/internal/health
            - github.com/srpinit/srpinit/internal/linux/
            - github.com/srpinit/srpinit/internal/localport$
            - github.com/srpinit/srpinit/internal/stats
            - github.com/srpinit/srpinit/internal/support/
            - github.com/srpinit/srpinit/internal/up
            - github.com/srpinit/srpinit/internal/volume
            - github.com/srpinit/srpinit/internal/wire
