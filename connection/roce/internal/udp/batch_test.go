package udp

import (
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

type segmentingFlow struct{ Flow }

func (segmentingFlow) Segments() bool { return true }

func TestABatchOfEqualDatagramsHasOnlyFullRuns(t *testing.T) {
	for _, size := range []int{1040, 4112} {
		b := NewBatch(segmentingFlow{})
		for b.Fits(size + 16) {
			b.Add(size)
		}
		for _, r := range b.runs {
			check.Equal(t, r.count, maxRunBytes/size)
		}
		b.Release()
	}
}
