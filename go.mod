module github.com/srpinit/srpinit

go 1.26.0

require (
	github.com/cenkalti/backoff/v5 v5.0.3
	github.com/vishvananda/netlink v1.3.1
	golang.org/x/sync v0.25.0
	golang.org/x/sys v0.51.0
)

require github.com/vishvananda/netns v0.0.5 // indirect
