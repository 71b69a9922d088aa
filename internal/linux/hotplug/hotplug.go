// Package hotplug tells cheaply whether the machine's devices or mounts may have changed.
package hotplug

import (
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Watcher detects changes each time it is asked. Only one goroutine may use it.
type Watcher struct {
	root   string
	events string
	// mounts is a descriptor that poll marks after each mount or unmount. As an os.File, Go's poller would take the mark.
	mounts int
}

// New watches the machine whose sys is in root.
func New(root string) *Watcher {
	mounts, _ := openMounts() // -1 after a failure
	return &Watcher{root: root, mounts: mounts}
}

func openMounts() (int, error) {
	return unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
}

// Changed reports whether the kernel has announced a device or changed a mount since the last call.
// It is true the first time, and whenever it cannot tell.
func (w *Watcher) Changed() bool {
	before := w.events
	w.events = sysfs.At(w.root).Text("sys/kernel/uevent_seqnum")
	ready, err := unix.Poll([]unix.PollFd{{Fd: int32(w.mounts), Events: unix.POLLPRI}}, 0)
	return w.events != before || w.events == "" || w.mounts < 0 || ready > 0 || err != nil
}

// Close ends the watch.
func (w *Watcher) Close() {
	if w.mounts >= 0 {
		_ = unix.Close(w.mounts)
	}
}
