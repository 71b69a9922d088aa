package advice_test

import (
	"testing"

	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestFit(t *testing.T) {
	login := advice.Command{Flags: []string{"frontend", "force", "pkey", "timeout", "initiator-ext"}}
	up, bench := advice.Command{FollowsFile: true}, advice.Command{}
	for _, c := range []struct {
		command    advice.Command
		next, want string
	}{
		{up, "Load it, or use --frontend nbd.", "Load it, or use the target's key `frontend: nbd`."},
		{bench, "Load it, or use --frontend nbd. See dmesg.", "Load it. See dmesg."},
		{up, "Check --pkey too.", "Check the target's key `pkey` too."},
		{up, "Unmount it. --force continues anyway, and loses writes.", "Unmount it."},
		{up, "Wait. --timeout allows more time.", "Wait. The tunable `timeout` allows more time."},
		{bench, "Log in with --initiator-ext HEX.\nName: 0x1", "Log in with --set initiator_ext=HEX.\nName: 0x1"},
		{up, "`srpinit logout --force host3` gives it up.", "`srpinit logout --force host3` gives it up."},
		{up, "Try --set path.mtu=1024 on /dev/a--b.", "Try --set path.mtu=1024 on /dev/a--b."},
		{up, "Add --force, or choose --set run_dir=DIR.", "Choose --set run_dir=DIR."},
		{up, "", ""},
	} {
		check.Equal(t, c.command.Fit(c.next), c.want)
		check.Equal(t, login.Fit(c.next), c.next)
	}
}

func TestFitMessage(t *testing.T) {
	logout, up := advice.Command{Flags: []string{"force", "initiator-ext"}}, advice.Command{FollowsFile: true}
	for message, want := range map[string]string{
		"sdb is held. Release it. --force loses writes.":   "sdb is held. Release it.",
		"sdb is held. --force loses writes. | sdc is too.": "sdb is held. | sdc is too.",
		"sdb is held\nAdd --force, or wait.":               "sdb is held\nwait.",
		"refused; give --initiator-ext target-guid":        "refused; give --set initiator_ext=target-guid",
		"unknown flag: --force":                            "unknown flag: --force",
		"down; `srpinit logout --force host3` ends it.":    "down; `srpinit logout --force host3` ends it.",
		"/dev/a--b is gone.\n\nSee dmesg. ":                "/dev/a--b is gone.\n\nSee dmesg. ",
	} {
		check.Equal(t, up.FitMessage(message), want)
		check.Equal(t, logout.FitMessage(message), message)
	}
}
