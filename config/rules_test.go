package config

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

const ruledLine = "id_ext=200500a0b8ab12cd,ioc_guid=00a0b80200ab12ef,dgid=fe800000000000000005ad0000aa0009," +
	"pkey=ffff,service_id=66"

func ruledTarget(t check.T, more string) Target {
	target, err := ParseTarget(ruledLine + more)
	check.NoError(t, err)
	return target
}

func rulesFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "srp_daemon.conf")
	check.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// verdicts holds what files say of ruledLine: deny, or allow and the options.
var verdicts = map[string]string{
	// Column 1 decides.
	"":               "allow",
	"#d\n":           "allow",
	"\n\nd\n":        "deny",
	"D\n":            "deny",
	"A\nd\n":         "allow",
	"#\xff\x00\nd\n": "deny",
	// Separators.
	"a pkey=ffff max_sect=1\tch_count=2,  comp_vector=3,\nd\n": "allow max_sect=1 ch_count=2 comp_vector=3",
	// Every key matches, as a number.
	"d id_ext=200500A0B8AB12CD\n":               "deny",
	"d id_ext=200500A0B8AB12CE\n":               "allow",
	"d ioc_guid=a0b80200ab12ef\n":               "deny",
	"d ioc_guid=0\n":                            "allow",
	"d service_id=0000000000000066\n":           "deny",
	"d service_id=102\n":                        "allow",
	"d dgid=FE800000000000000005AD0000AA0009\n": "deny",
	"d dgid=fe810000000000000005ad0000aa0009\n": "allow",
	"d dgid=fe800000000000005ad0000aa0009\n":    "deny",
	"d dgid=fe80\n":                             "allow",
	"d pkey=ffff\n":                             "deny",
	"d pkey=7fff\n":                             "allow",
	"d pkey=0\n":                                "allow",
	"d pkey=00000ffff\n":                        "deny",
	"d pkey=1ffff\n":                            "deny",
	// Every option, as written.
	"a tl_retry_count=2,sg_tablesize=3,queue_size=004,max_sect=5,max_cmd_per_lun=6\n": "allow " +
		"tl_retry_count=2 sg_tablesize=3 queue_size=004 max_sect=5 max_cmd_per_lun=6",
	"a comp_vector=0,cmd_sg_entries=255,ch_count=1,allow_ext_sg=1\n": "allow " +
		"comp_vector=0 cmd_sg_entries=255 ch_count=1 allow_ext_sg=1",
	// Keys are ANDed, the first match wins, and options never merge.
	"d pkey=ffff,service_id=67\n":                            "allow",
	"d pkey=ffff,service_id=66\n":                            "deny",
	"a pkey=1,max_sect=1\na max_sect=2\na queue_size=3\nd\n": "allow max_sect=2",
	"d service_id=66\na\n":                                   "deny",
	// The oddities that srp_daemon accepts.
	"apkey=ffff\nd\n":                "allow",
	"dpkey=ffff\n":                   "deny",
	"d pkey=\n":                      "deny",
	"d dgid=,id_ext=\n":              "deny",
	"d pkey=1,pkey=ffff\n":           "deny",
	"d pkey=ffff,pkey=1\n":           "allow",
	"d pkey=1,pkey=\n":               "deny",
	"a max_sect=1,max_sect=2\n":      "allow max_sect=1 max_sect=2",
	"a max_sect=,tl_retry_count=9\n": "allow max_sect= tl_retry_count=9",
	// What it rejects, and does no harm.
	"d":                            "deny",
	"a max_sect=1\r\nd\r\n":        "allow max_sect=1",
	"\ufeffd\n":                    "deny",
	"\xff\xfed\x00\n\x00":          "deny",
	"  d\n":                        "deny",
	" \t\nd\n":                     "deny",
	"d # all\n":                    "deny",
	"allow pkey=ffff\nd\n":         "allow",
	"Deny\n":                       "deny",
	"d PKEY=0xFFFF\n":              "deny",
	"d pkey=ffff ,service_id=66\n": "deny",
	"d dgid=fe80:0000:0000:0000:0005:ad00:00aa:0009\n": "deny",
	"d max_sect=1\n":         "deny",
	"a max_it_iu_size=996\n": "allow max_it_iu_size=996",
	// Its buffers are no limit here.
	"d" + strings.Repeat(" ", 300) + "pkey=1\n": "allow",
	"a" + strings.Repeat(" max_sect=1", 20):     "allow" + strings.Repeat(" max_sect=1", 20),
}

func TestRulesMeanWhatTheyDoToSrpDaemon(t *testing.T) {
	for text, want := range verdicts {
		rules, err := ReadRules(rulesFile(t, text))
		check.That(t, err == nil, "%q: %v", text, err)
		rule, ok := rules.Admit(ruledTarget(t, ""), false)
		got := strings.Join(append([]string{map[bool]string{true: "allow", false: "deny"}[ok]}, rule.Options...), " ")
		check.That(t, got == want, "%q: got %q, want %q", text, got, want)
	}
}

func TestBadRulesNameTheirLine(t *testing.T) {
	for line, want := range map[string]string{
		"x":                                 "starts with none of",
		"pkey=ffff":                         "starts with none of",
		"dgid=fe80":                         "no such key",
		"also":                              "is not KEY=VALUE",
		"a pkey= ffff":                      "is not KEY=VALUE",
		"a initiator_ext=1":                 "no such key",
		"a io_class=ff00":                   "no such key",
		"a via=mlx5_0:1":                    "no such key",
		"a max_sect=0x10":                   "not a decimal number",
		"a max_sect=-1":                     "not a decimal number",
		"a max_sect=12345678901234567":      "up to 16 digits",
		"a id_ext=g":                        "not a hex number",
		"a ioc_guid=00002c90300000003":      "up to 16 digits",
		"a pkey=000000ffff":                 "not a hex number",
		"a dgid=" + strings.Repeat("0", 33): "not a GID",
	} {
		path := rulesFile(t, "# first\n\n"+line+"\n")
		_, err := ReadRules(path)
		check.ErrorHas(t, err, path+":3: ")
		check.ErrorHas(t, err, want)
	}
}

func TestRulesFileMustExistAndFit(t *testing.T) {
	_, err := Load(Sources{Set: []string{"rules=" + filepath.Join(t.TempDir(), "missing")}})
	check.ErrorIs(t, err, fs.ErrNotExist)
	_, err = ReadRules(t.TempDir())
	check.ErrorHas(t, err, "is a directory")

	full := strings.Repeat("d\n", maxFileSize/2)
	rules, err := ReadRules(rulesFile(t, full))
	check.NoError(t, err)
	check.Equal(t, len(rules), maxFileSize/2+1)
	_, err = ReadRules(rulesFile(t, full+"\n"))
	check.ErrorHas(t, err, "1 MiB")
}

func TestNamedTargetsYieldOnlyToRulesWithAnID(t *testing.T) {
	for text, want := range map[string]bool{"d\n": true, "d pkey=\n": true, "d service_id=66\n": false} {
		rules, err := parseRules("f", text)
		check.NoError(t, err)
		_, ok := rules.Admit(ruledTarget(t, ""), true)
		check.That(t, ok == want, "%q: got %v", text, ok)
	}
	_, ok := Rules(nil).Admit(ruledTarget(t, ""), false)
	check.That(t, !ok, "without rules, what nobody named is allowed")
}

func TestRuleOptionsReachALoginWithinRange(t *testing.T) {
	path := rulesFile(t, "a max_sect=1,max_sect=02,queue_size=5,tl_retry_count=9,ch_count=\n")
	c, err := Load(Sources{Set: []string{"rules=" + path}})
	check.NoError(t, err)
	check.DeepEqual(t, c.Rules[0].Apply(ruledTarget(t, ",queue_size=6")).Options, map[string]int{
		"max_sect": 2, "queue_size": 6, "tl_retry_count": 7,
	})
	check.DeepEqual(t, c.Warnings, []string{
		path + ":1: tl_retry_count=9 is out of range, so a login takes 7",
		path + ":1: ch_count has no value, so a login leaves it out",
	})
}

func FuzzRules(f *testing.F) {
	for text := range verdicts {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		rules, err := parseRules("f", text)
		if err != nil {
			check.ErrorHas(t, err, "f:")
			return
		}
		target := ruledTarget(t, "")
		rule, ok := rules.Admit(target, false)
		check.That(t, rule.Origin != "" && rule.Allow == ok, "no rule decides: %+v", rule)

		// What a rule adds is a valid part of an add_target line, and leads to no other service.
		applied, more := rule.Apply(target), ""
		for key, n := range applied.Options {
			more += fmt.Sprintf(",%s=%d", key, n)
		}
		check.DeepEqual(t, applied, ruledTarget(t, more))

		windows, err := parseRules("f", strings.ReplaceAll(text, "\n", "\r\n")+"\r\n")
		check.NoError(t, err)
		check.DeepEqual(t, windows, rules)
	})
}
