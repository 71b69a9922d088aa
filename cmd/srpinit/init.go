package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/internal/boot"
)

// isInit reports whether the kernel has started this process from an initramfs. A container's first process is not one.
func isInit() bool {
	return os.Getpid() == 1 && boot.InInitramfs() &&
		(len(os.Args) < 2 || os.Args[1] == "boot" || filepath.Base(os.Args[0]) == "init" || os.Getenv("PATH") == "")
}

// initArgs returns the words that the kernel has passed on, as it does not know them. They are for the next init.
func initArgs() []string {
	return slices.DeleteFunc(slices.Clone(os.Args[1:]), func(word string) bool {
		return word == "boot" || word == "--kexec"
	})
}

// runInit never returns, as the kernel would panic.
func runInit() {
	// Ignoring them would be inherited.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT,
		syscall.SIGABRT, syscall.SIGPIPE)
	debug.SetGCPercent(-1) // a boot that goes well needs none
	debug.SetMemoryLimit(128 << 20)
	args := []string{"boot"}
	if slices.Contains(os.Args, "--kexec") {
		args = append(args, "--kexec")
	}
	for {
		func() {
			defer func() {
				if v := recover(); v != nil {
					fmt.Fprintf(os.Stderr, "srpinit: this is a bug: %v\n%s", v, debug.Stack())
				}
			}()
			if err := boot.MountSystem(); err != nil {
				fmt.Fprintln(os.Stderr, "srpinit:", err)
			}
			(&app{isInit: true}).run(context.Background(), args, os.Stdout, os.Stderr)
		}()
		for !boot.InInitramfs() { // the real root is not ours to boot in, nor its shell ours to offer
			time.Sleep(time.Hour)
		}
		boot.Pause(os.Stderr, time.Minute)
	}
}
