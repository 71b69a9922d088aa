package pin

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestOnlyAdditionsPass(t *testing.T) {
	const released = `{"id":18446744073709551615,"luns":[{"ro":false}],"none":null}`
	for _, c := range []struct{ old, replacement, want string }{
		{`"ro":false`, `"ro":false,"new":1`, ""},
		{`"id"`, `"new":[],"id"`, ""},
		{`"id"`, `"ID"`, ".id is missing"},
		{`"ro":false`, ``, ".luns[0].ro is missing"},
		{`,"none":null`, ``, ".none is missing"},
		{`615`, `614`, ".id was 18446744073709551615, and is 18446744073709551614"},
		{`false`, `"false"`, `.luns[0].ro was false, and is "false"`},
		{`null`, `[]`, ".none was null, and is []"},
		{`{"ro":false}`, `7`, `.luns[0] was {"ro":false}, and is 7`},
		{`{"ro":false}`, ``, `.luns was [{"ro":false}], and is []`},
	} {
		written := strings.Replace(released, c.old, c.replacement, 1)
		changes := compare("", decode(t, []byte(released)), decode(t, []byte(written)))
		check.Equal(t, strings.Join(changes, "\n"), c.want)
	}
}
