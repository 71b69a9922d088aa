//go:build lab

package lab

import "testing"

func TestResidentDaemonTakesDevicesOver(t *testing.T) {
	d := loginDevices(t, openTarget)
	finish := d.startFio(1, 8, "--rate=,512k")
	on(t, "client", clientProgram+" daemon --metrics 127.0.0.1:0 >/tmp/resident.log 2>&1 & echo $! >/tmp/resident.pid")
	t.Cleanup(func() {
		t.Log(on(t, "client", clientProgram+` logout --all --force || true; pid=$(cat /tmp/resident.pid); kill $pid
			while kill -0 $pid 2>/dev/null; do sleep 0.1; done; cat /tmp/resident.log`))
	})
	log := on(t, "client", `timeout 60 sh -c 'until grep -q "I/O resumes" /tmp/resident.log; do sleep 0.1; done'
		cat /tmp/resident.log`)
	wantText(t, log, "taking over from the daemon that was started on demand", "sessions=1")
	finish()
	inClient(t, 0, "doctor", "health   ok")
}
