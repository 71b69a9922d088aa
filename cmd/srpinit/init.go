package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/internal/boot"
)

// isInit reports whether the kernel has started this process from an initramfs. A container's first process is not one.
func isInit() bool {
	return os.Getpid() == 1 && boot.InInitramfs() && (len(os.Args) < 2 || os.Args[1] == "boot" || os.Getenv("TERM") == "linux" && os.Getenv("PATH") == "")
}

// runInit never returns, as the kernel would panic. The kernel passes on the words that it does not know; those are for the next init.
func runInit() {
	// Ignoring them would be inherited.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGABRT, syscall.SIGPIPE)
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
		boot.Pause(os.Stderr, time.Minute)
	}
}
