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
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  exclusions:
    presets: [std-error-handling]
  settings:
    exhaustive:
      default-signifies-exhaustive: true
      # Wire codes are open sets: a peer may send any value.
      ignore-enum-types: internal/wire/
    gocyclo:
      min-complexity: 20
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
          allow: [$gostd, github.com/srpinit/srpinit/internal/wire]
        mad:
          files: ["**/mad/**", "!$test"]
          list-mode: lax
          deny: &project
            - pkg: github.com/srpinit/srpinit/
              desc: it is not below this layer
          allow:
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/hexid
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
            - github.com/srpinit/srpinit/internal/wire/ib
            - github.com/srpinit/srpinit/mad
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
        session:
          files: ["**/session/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/aio
            - github.com/srpinit/srpinit/internal/support/bufpool
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/fanout
            - github.com/srpinit/srpinit/internal/wire/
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
        config:
          files: ["**/config/**", "!$test"]
          list-mode: lax
          deny: *project
          allow:
            - github.com/srpinit/srpinit/connection$
            - github.com/srpinit/srpinit/internal/support/bytesize
            - github.com/srpinit/srpinit/internal/support/defaults
            - github.com/srpinit/srpinit/internal/support/hexid
            - github.com/srpinit/srpinit/internal/wire/
            - github.com/srpinit/srpinit/ioc
            - github.com/srpinit/srpinit/login
            - github.com/srpinit/srpinit/mad
            - github.com/srpinit/srpinit/session
