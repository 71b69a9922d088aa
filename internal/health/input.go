package health

import (
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Input is what was asked for, and what is attached.
type Input struct {
	// Root has sys, dev and proc.
	Root string
	// Sessions is all of them, after their backends' checks. Unreadable says why some may be missing.
	Sessions   []backend.Attachment
	Unreadable error
	Targets    []WantedTarget
	Mounts     []WantedMount
	Drains     []resolve.Drain
	// KernelLog, if set, returns the kernel's messages, oldest first. It is called once at most.
	KernelLog func() []string
}

// WantedTarget is a target of the config file, or what its rules have attached.
type WantedTarget struct {
	// Name is IOCGUID-IDEXT for a service that the rules have attached.
	Name     string
	Optional bool
	// NeedsAdapter says that only an RDMA adapter can reach it.
	NeedsAdapter bool
	// MinPaths is the file's paths, or zero.
	MinPaths int
	// LUNs is those that the file names. All are wanted if it is empty.
	LUNs []uint64
	// Unseen is those of LUNs that up has never found. Without them the target is only degraded, if it has a disk.
	Unseen []uint64
	// ReadOnly is the file's read_only.
	ReadOnly bool
	// Removed has, by the Key of a userspace session, the target ports whose addresses the file no longer has.
	// Such a path counts only while the session runs on it.
	Removed map[string][]string
	// Sessions has the Key of each of its sessions in [Input.Sessions].
	Sessions []string
	// Missing is the paths that up has brought up, or that the file names, and that no session has.
	Missing []MissingPath
}

// MissingPath is a wanted path without a session. What is not known of it is empty.
type MissingPath struct {
	// Key is the session's.
	Key                   string
	LocalPort, TargetPort string
	// Reason says why it is missing, such as the last login's failure.
	Reason string
	// Since is when it was found to be missing.
	Since time.Time
}

// WantedMount is a mount of the config file.
type WantedMount struct {
	Path     string
	Optional bool
	// ReadOnly says that its options ask for that.
	ReadOnly bool
	// Device is what up has mounted there, if it has.
	Device string
}
