package convert

import (
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// fill gives every exported field that v leads to a value other than zero, and to each number another.
func fill(v reflect.Value, count *uint64) {
	*count++
	switch {
	case !v.CanSet():
	case v.Type() == reflect.TypeFor[netip.Addr]():
		v.Set(reflect.ValueOf(netip.AddrFrom4([4]byte{192, 0, 2, byte(*count)})))
	case v.CanInt():
		v.SetInt(int64(*count))
	case v.CanUint():
		v.SetUint(*count)
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.String:
		v.SetString(string(rune('A' + *count)))
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem(), count)
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), count)
	case v.Kind() == reflect.Struct:
		for i := range v.NumField() {
			fill(v.Field(i), count)
		}
	}
}

// wantRoundTrip asserts that every exported field of a T crosses the socket, but for the local ones.
func wantRoundTrip[T, Wire any](t *testing.T, encode func(T) Wire, decode func(Wire) T, local ...string) {
	t.Helper()
	var value T
	fill(reflect.ValueOf(&value).Elem(), new(uint64))
	sent := reflect.Indirect(reflect.ValueOf(value))
	got := reflect.Indirect(reflect.ValueOf(decode(encode(value))))
	for i := range sent.NumField() {
		field := sent.Type().Field(i)
		if field.IsExported() && !slices.Contains(local, field.Name) {
			same := reflect.DeepEqual(got.Field(i).Interface(), sent.Field(i).Interface())
			check.That(t, same, "%v.%s does not cross the socket", sent.Type(), field.Name)
		}
	}
}

// A field that is added to one of these types needs a place in package api too.
func TestEveryFieldCrossesTheSocket(t *testing.T) {
	wantRoundTrip(t, EncodeOptions, DecodeOptions, "Known", "KnownAt", "Drains", "Ports", "ByVerbs")
	wantRoundTrip(t, EncodeAttachOptions, DecodeAttachOptions, "Adopt")
	wantRoundTrip(t, EncodeNexus, DecodeNexus, "Active") // it must be the index of a path
	wantRoundTrip(t, EncodeAttachment, DecodeAttachment, "Handle")
	wantRoundTrip(t, EncodeUnit, DecodeUnit, "Port")
	wantRoundTrip(t, EncodeProbe, DecodeProbe)
}

// An earlier release would fail over between all that it finds in Paths.
func TestJoinedPathsAreKeptFromEarlierReleases(t *testing.T) {
	own, joined := backend.Path{Address: "a", IDExt: 1}, backend.Path{Address: "b", IDExt: 2}
	later := backend.Path{Address: "c", IDExt: 1}
	encoded := EncodeNexus(&backend.Nexus{Paths: []backend.Path{own, joined, later}, Active: 2})
	check.DeepEqual(t, encoded.Paths, Each([]backend.Path{own, later}, EncodePath))
	check.DeepEqual(t, DecodeNexus(encoded), &backend.Nexus{Paths: []backend.Path{own, later, joined}, Active: 1})
}
