package rmpp

import (
	"cmp"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

func TestAgreesWithLinux(t *testing.T) {
	var segments []ib.MAD
	for _, m := range wiretest.MADs(t, wiretest.IPv6) {
		if m.RMPP().Type == ib.RMPPData {
			segments = append(segments, m)
		}
	}
	r := NewReceiver(segments[0], 1000)
	for _, m := range segments {
		_, fault := r.Add(m)
		check.Equal(t, cmp.Or(Check(m.RMPP()), fault), 0)
	}
	ack := r.Ack()
	whole := r.Take()
	check.That(t, r.Done() && len(whole.Data) == ib.SAHeaderLen+1000, "got %d bytes", len(whole.Data))
	check.That(t, ack.Method == ib.MethodGetTable && ack.RMPP().Segment == 5, "got %+v", ack)

	s := NewSender(whole, 5)
	for _, want := range segments {
		got, _ := s.Next()
		check.Equal(t, got.RMPP(), want.RMPP())
		check.DeepEqual(t, got.Data[ib.RMPPHeaderLen:], want.Data[ib.RMPPHeaderLen:])
	}
}

func TestAnyLengthSurvivesAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		class := rapid.SampledFrom([]ib.Class{ib.ClassSA, ib.ClassDM, 0x30}).Draw(t, "class")
		m := ib.MAD{Class: class, Data: make([]byte, ib.ClassHeaderLen(class)+rapid.IntRange(0, 2000).Draw(t, "length"))}
		for i := range m.Data {
			m.Data[i] = byte(i % 251)
		}
		var segments []ib.MAD
		s := NewSender(m, Window)
		for segment, ok := s.Next(); ok; segment, ok = s.Next() {
			check.NoError(t, segment.Parse(segment.Append(nil)))
			segments = append(segments, segment)
		}
		r := NewReceiver(segments[0], len(m.Data)-ib.ClassHeaderLen(class))
		for _, segment := range rapid.Permutation(slices.Concat(segments, segments)).Draw(t, "order") {
			_, fault := r.Add(segment)
			check.Equal(t, fault, 0)
		}
		ack := r.Ack()
		check.That(t, s.Ack(ack.RMPP()) == 0 && s.Done() && r.Done(), "not done after %+v", ack.RMPP())
		check.DeepEqual(t, r.Take().Data[ib.RMPPHeaderLen:], m.Data[ib.RMPPHeaderLen:])
	})
}

func FuzzReceiver(f *testing.F) {
	f.Add([]byte{1, 1, 3, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 5, 0, 0, 0, 0, 2, 0, 0, 0, 30})
	f.Fuzz(func(t *testing.T, headers []byte) {
		const limit = 700
		m := ib.MAD{Class: ib.ClassSA, Data: make([]byte, ib.MADDataLen)}
		r := NewReceiver(m, limit)
		s := NewSender(m, 1)
		for header := range slices.Chunk(headers, ib.RMPPHeaderLen) {
			copy(m.Data, header)
			if h := m.RMPP(); Check(h) != 0 {
				continue
			} else if h.Type == ib.RMPPAck {
				s.Ack(h)
				s.Next()
			} else if due, _ := r.Add(m); due {
				r.Ack()
			}
			check.That(t, len(r.early) <= Window && len(r.m.Data) <= ib.SAHeaderLen+limit, "it holds too much")
		}
	})
}
