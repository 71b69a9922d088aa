package main

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/session"
)

const (
	longName   = "the-second-array-in-the-east-hall-of-the-old-building-that-has-the-scratch"
	longLocal  = "2001:db8:1111:2222:3333:4444:5555:6666"
	longTarget = "[2001:db8:1111:2222:3333:4444:5555:7777]:5555"
	longGID    = "fe800000000000000002c90300a1b2c1"
)

// wideStatus returns the text of a status in which everything is as long as it can be.
func wideStatus(t *testing.T, s screen) string {
	info := session.Info{WWID: "naa.60014055b1ab00100000000000000000", Size: 1 << 40}
	timers := []backend.Timer{{Name: "first", Length: 1500 * time.Millisecond}, {Name: "second", Length: -1}}
	sessions := []backend.Attachment{{
		Frontend: backend.Socket, Name: "srp10", Socket: "/run/a.sock", Port: longLocal, Address: longTarget,
		Paths: []backend.Path{{Local: netip.MustParseAddr(longLocal), Address: longTarget}},
		State: "paused", Reason: strings.Repeat("no answer\x1b[2J\t", 20), Timers: timers, Ours: true,
		Disks: []backend.Disk{{Info: info, Export: "0"}},
	}, {
		Frontend: backend.Kernel, Name: "host100", Port: "mlx5_bond_10:1", Address: longGID, IOCGUID: 1,
		State: backend.Running, Timers: timers,
		Disks: []backend.Disk{{Info: info, Device: "/dev/sdaa", Access: backend.AccessNonOptimized}},
	}}
	report := health.Diagnose(health.Input{
		Root: t.TempDir(), Sessions: sessions,
		Targets: []health.WantedTarget{{Name: longName, Sessions: []string{sessions[0].Key()}}},
	})
	var text strings.Builder
	result := statusResult{sessionsResult: describeSessions(sessions, nil), Health: describeHealth(report), screen: s}
	result.writeText(&text)
	return text.String()
}

func TestStatusFitsAndCutsNoName(t *testing.T) {
	for _, width := range []int{100, 80} {
		text := wideStatus(t, screen{width: width})
		for line := range strings.Lines(text) {
			line = strings.TrimSuffix(line, "\n")
			check.That(t, len([]rune(line)) <= width && !strings.HasSuffix(line, " ") && !strings.ContainsAny(line, "\x1b\t"),
				"%q does not suit %d columns:\n%s", line, width, text)
		}
		for _, name := range []string{longName, longLocal, longTarget, longGID, "1.5/off", "another program: host100"} {
			check.That(t, strings.Contains(text, name), "%s is missing from:\n%s", name, text)
		}
	}
}

func TestColourChangesNoLayout(t *testing.T) {
	coloured := wideStatus(t, screen{width: 100, colour: true})
	check.That(t, strings.Contains(coloured, "\x1b[32mrunning\x1b[0m"), "got %q", coloured)
	check.Equal(t, regexp.MustCompile("\x1b\\[[0-9;]*m").ReplaceAllString(coloured, ""), wideStatus(t, screen{width: 100}))
}

func TestOnlyATerminalGetsColour(t *testing.T) {
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check.NoError(t, err)
	defer terminal.Close()
	file, err := os.Create(t.TempDir() + "/out")
	check.NoError(t, err)
	defer file.Close()
	for _, tc := range []struct {
		out            *os.File
		term, noColour string
		want           bool
	}{
		{terminal, "xterm", "", true},
		{terminal, "dumb", "", false},
		{terminal, "xterm", "1", false},
		{file, "xterm", "", false},
	} {
		t.Setenv("TERM", tc.term)
		t.Setenv("NO_COLOR", tc.noColour)
		t.Setenv("CLICOLOR", "")
		check.Equal(t, fmt.Sprint(tc, screenOf(tc.out).colour), fmt.Sprint(tc, tc.want))
	}
}
