//go:build lab

package lab

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

const patience = labtest.Patience

// The helpers that the labs' suites share.
var (
	command  = labtest.Command
	try      = labtest.Try
	run      = labtest.Run
	on       = labtest.On
	wantText = labtest.WantText
	await    = labtest.Await
)

// service is a srpinit that runs until it is stopped.
type service struct {
	*exec.Cmd
	stderr bytes.Buffer
}

// start returns when srpinit has printed its result, which says that it is ready.
func start[Result any](t *testing.T, result *Result, args ...string) *service {
	t.Helper()
	s := &service{Cmd: command(t, program, append(args, "--json")...)}
	s.Stderr = &s.stderr
	stdout, err := s.StdoutPipe()
	if err == nil {
		err = s.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	if err := json.NewDecoder(stdout).Decode(result); err != nil {
		t.Fatalf("srpinit %q: exit %d\n%s", args, s.wait(), &s.stderr)
	}
	t.Cleanup(func() {
		if s.ProcessState == nil {
			s.stop(t)
		}
	})
	return s
}

func (s *service) wait() (code int) {
	_ = s.Wait()
	return s.ProcessState.ExitCode()
}

func (s *service) stop(t *testing.T) {
	t.Helper()
	_ = s.Process.Signal(syscall.SIGTERM)
	if code := s.wait(); code != 0 || t.Failed() {
		t.Errorf("srpinit exited with %d:\n%s", code, &s.stderr)
	}
}

type attached struct {
	*service
	Sessions []struct {
		InitiatorID string `json:"initiator_id"`
		LUNs        []struct {
			Size      int64
			BlockSize int `json:"block_size"`
			WWID      string
		}
	}
}

func loginArgs(args ...string) []string {
	return append([]string{"login", "--frontend", "socket", "--socket", "disk.sock", "--foreground"}, args...)
}

func attach(t *testing.T, args ...string) *attached {
	t.Helper()
	a := new(attached)
	a.service = start(t, a, loginArgs(args...)...)
	return a
}

func uri(lun int) string { return fmt.Sprintf("nbd+unix:///%d?socket=disk.sock", lun) }

func random(n int) []byte {
	var seed [32]byte
	copy(seed[:], strconv.FormatUint(rand.Uint64(), 36))
	data := make([]byte, n)
	_, _ = rand.NewChaCha8(seed).Read(data)
	return data
}

func writeShared(t testing.TB, name string, data []byte) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(shared, name), data, 0o600); err != nil {
		t.Fatal(err)
	}
}

// wantStored checks a range of the file behind one of the real target's LUNs.
func wantStored(t *testing.T, lun int, offset int64, want []byte) {
	t.Helper()
	got := on(t, "target", fmt.Sprintf(
		"dd if=/run/guest/lun%d.img bs=1M iflag=skip_bytes,count_bytes skip=%d count=%d status=none | sha256sum", lun, offset,
		len(want)))
	if sum := fmt.Sprintf("%x", sha256.Sum256(want)); !strings.HasPrefix(got, sum) {
		t.Errorf("%d bytes at %d of LUN %d's backing file hash to %s, want %s", len(want), offset, lun, got, sum)
	}
}

// copyIn writes a random image with nbdcopy, and checks the backing file.
func copyIn(t *testing.T, lun, size int) {
	t.Helper()
	image := random(size)
	writeShared(t, "image", image)
	run(t, "nbdcopy", "--flush", "image", uri(lun))
	wantStored(t, lun, 0, image)
}

// fioJob writes random blocks with checksums, and reads them back.
func fioJob(size string) []string {
	return []string{
		"--name=verify", "--rw=randwrite", "--bsrange=4k-256k", "--iodepth=32", "--size=" + size, "--verify=crc32c",
		"--verify_fatal=1", "--verify_state_save=0", "--allow_file_create=0", fmt.Sprint("--randseed=", rand.Uint32()),
	}
}

// verifyWithFio runs fioJob over NBD, and then has fio find the same blocks in the backing file.
func verifyWithFio(t *testing.T, lun, mebibytes int, extra ...string) {
	t.Helper()
	job := fioJob(fmt.Sprintf("%dm", mebibytes))
	wantText(t, run(t, "fio", append(append(job, extra...), "--ioengine=nbd", "--uri="+uri(lun))...), "err= 0", "READ:",
		"WRITE:")
	verifyStored(t, job, lun, mebibytes)
}

// verifyStored has fio find a job's blocks in the backing file.
func verifyStored(t *testing.T, job []string, lun, mebibytes int) {
	t.Helper()
	on(t, "target", fmt.Sprintf("head -c %dM /run/guest/lun%d.img >%s/stored", mebibytes, lun, shared))
	wantText(t, run(t, "fio", append(job, "--verify_only", "--filename=stored")...), "err= 0", "READ:")
}

// Matches for nft: the BTH's opcode, an AETH's syndrome, and the attribute of a CM message.
const (
	opcode    = "udp dport 4791 @th,64,8 "
	syndrome  = opcode + "0x11 @th,160,8 "
	cmMessage = opcode + "0x64 @th,232,8 7 @th,352,16 "
	// An SRP_CMD's CDB starts 32 bytes into the payload.
	write10   = opcode + "{ 0, 4 } @th,416,8 0x2a "
	fuaWrite  = opcode + "{ 0, 4 } @th,416,16 0x2a08 "
	syncCache = opcode + "4 @th,416,8 0x35 "
)

// filter applies nft rules, in place of any others, to both directions of this host's traffic. It returns
// a function that reads the rules' counters in order, inbound before outbound.
// All that passes between two guests counts as outbound.
func filter(t testing.TB, rules ...string) func() []int {
	t.Helper()
	script := "table bridge fault; delete table bridge fault; table bridge fault {\n"
	for _, hook := range []string{"input", "postrouting"} {
		script += fmt.Sprintf("chain %s { type filter hook %[1]s priority 0;\n%s\n}\n", hook, strings.Join(rules, "\n"))
	}
	writeShared(t, "fault.nft", []byte(script+"}\n"))
	run(t, "nft", "-f", "fault.nft")
	t.Cleanup(func() { heal(t) })
	return func() (counts []int) {
		rules := run(t, "nft", "list", "table", "bridge", "fault")
		for _, m := range regexp.MustCompile(`packets (\d+)`).FindAllStringSubmatch(rules, -1) {
			n, _ := strconv.Atoi(m[1])
			counts = append(counts, n)
		}
		return counts
	}
}

func heal(t testing.TB) { run(t, "nft", "table bridge fault; delete table bridge fault") }

// startLoss drops a percentage of RoCE packets each way.
// Its result fails the test unless some were from the guest, and some to it.
func startLoss(t testing.TB, guest string, percent int) (verify func()) {
	t.Helper()
	mac := map[string]string{"target": "52:54:00:00:00:02", "client": "52:54:00:00:00:03"}[guest]
	drop := fmt.Sprintf(" udp dport 4791 numgen random mod 100 < %d counter drop", percent)
	counters := filter(t, "ether saddr "+mac+drop, "ether daddr "+mac+drop)
	return func() {
		lost := counters()
		from, to := lost[0]+lost[2], lost[1]+lost[3]
		t.Logf("dropped %d packets from the %s and %d to it", from, guest, to)
		if from == 0 || to == 0 {
			t.Error("the test met no loss")
		}
	}
}

// lose has a loss of 2% last for the rest of the test.
func lose(t *testing.T, guest string) { t.Cleanup(startLoss(t, guest, 2)) }

// watchTarget returns a count of the lines with text that the target's kernel logs from now on.
func watchTarget(t *testing.T, text string) func() string {
	on(t, "target", "dmesg -C") // a full log would lose old lines as it gains others
	return func() string { return strings.TrimSpace(on(t, "target", "dmesg | grep -c '"+text+"' || true")) }
}
