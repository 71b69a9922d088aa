package ioc_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// fabric has its SM at LID 1, and our port at LID 2.
type fabric struct {
	fakefabric.Subnet
	sa    *fakefabric.SA
	nodes []fakefabric.Node

	mu    sync.Mutex
	ports []ioc.Port
}

func node(lid mad.LID) fakefabric.Node {
	return fakefabric.Node{LID: lid, GUID: 0x100 + mad.GUID(lid), IOC: mad.GUID(lid) << 8}
}

// newFabric has targets from LID 3, of which the first silent do not answer, and then one port that is none.
func newFabric(t *testing.T, targets, silent int) *fabric {
	f := new(fabric)
	for i := range targets {
		f.nodes = append(f.nodes, node(mad.LID(3+i)))
		if i >= silent {
			f.Serve(t, f.nodes[i])
		}
	}
	f.nodes = append(f.nodes, fakefabric.Node{LID: mad.LID(3 + targets), GUID: 1})
	f.sa = f.SA(t, 1, f.nodes...)
	f.ports = []ioc.Port{
		{
			Name: "a", MADs: f.Engine(t, 2, mad.Config{}), LID: 2, GID: node(2).GID(), SM: f.sa.Addr,
			PKeys: []mad.PKey{0xffff, 0, 0x8000}, Reports: true,
		},
	}
	return f
}

func (f *fabric) agent(cfg ioc.AgentConfig) *ioc.Agent {
	return ioc.NewAgent(func() []ioc.Port {
		f.mu.Lock()
		defer f.mu.Unlock()
		return slices.Clone(f.ports)
	}, cfg)
}

// requests counts what we ask the SA, by method and attribute.
func (f *fabric) requests(edit func(*ib.MAD) bool) func(mad.Method, mad.Attribute) int {
	counts := make(map[[2]int]int)
	f.SetFilter(func(_, to mad.LID, m *ib.MAD) bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		if to == 1 && !m.RMPP().Active {
			counts[[2]int{int(m.Method), int(m.Attribute)}]++
		}
		return edit != nil && edit(m)
	})
	return func(m mad.Method, a mad.Attribute) int {
		f.mu.Lock()
		defer f.mu.Unlock()
		return counts[[2]int{int(m), int(a)}]
	}
}

func names(targets []ioc.Target) (names []string) {
	for _, t := range targets {
		names = append(names, fmt.Sprintf("%s %d %04x", t.Port, t.Addr.LID, uint16(t.Addr.PKey)))
	}
	return names
}

func TestScanFallsBackToNodeRecords(t *testing.T) {
	for name, edit := range map[string]func(*ib.MAD){
		"": func(*ib.MAD) {},
		"no capability": func(m *ib.MAD) {
			if m.Attribute == ib.AttrClassPortInfo {
				clear(m.Data)
			}
		},
		"table too large": func(m *ib.MAD) {
			if m.Attribute == ib.AttrPortInfoRecord && m.Method == 0x92 {
				m.Status = ib.StatusTooManyRecords
			}
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFabric(t, 2, 0)
			asked := f.requests(func(m *ib.MAD) bool {
				edit(m)
				return false
			})
			targets, failures := f.agent(ioc.AgentConfig{}).Scan(t.Context())
			check.DeepEqual(t, names(targets), []string{"a 3 ffff", "a 4 ffff"})
			check.Equal(t, len(failures), 0)
			check.Equal(t, asked(ib.MethodGetTable, ib.AttrNodeRecord) == 1, name != "")
			got := targets[1]
			check.That(t, got.Addr.GID == node(4).GID() && got.Controller.GUID == 0x400 && got.Service.IDExt == 0x401 &&
				got.Service.ID == 0x402, "got %+v", got)
		})
	}
}

func TestScanCoversPortsAndPartitions(t *testing.T) {
	for _, targets := range []int{2, 100} { // so many get their paths from tables
		synctest.Test(t, func(t *testing.T) {
			f := newFabric(t, targets, 0)
			f.nodes[1].PKeys = []mad.PKey{0x8001, 0x8002}
			down := errors.New("down")
			f.ports = append(f.ports, ioc.Port{Name: "b", Err: down},
				ioc.Port{
					Name: "c", MADs: f.Engine(t, 200, mad.Config{}), LID: 200, SM: f.sa.Addr,
					PKeys: []mad.PKey{0x8003, 0x8002, 0x8001, 0x8002},
				})
			asked := f.requests(nil)
			found, failures := f.agent(ioc.AgentConfig{}).Scan(t.Context())
			check.DeepEqual(t, names(found[targets:]), []string{"c 4 8002", "c 4 8001"})
			check.That(t, len(failures) == 1 && failures[0].Port == "b" && errors.Is(failures[0], down), "got %v", failures)
			check.Equal(t, asked(ib.MethodGetTable, ib.AttrPathRecord) > 0, targets == 100)
		})
	}
}

func TestSilentTargetsCostOneTimeout(t *testing.T) {
	for _, method := range []ioc.Method{ioc.MethodMask, ioc.MethodNodes} {
		synctest.Test(t, func(t *testing.T) {
			f := newFabric(t, 1000, 990)
			start := time.Now()
			targets, failures := f.agent(ioc.AgentConfig{Method: method}).Scan(t.Context())
			check.That(t, len(targets) == 10 && len(failures) == 990, "got %d and %d", len(targets), len(failures))
			check.ErrorHas(t, failures[0], "scan a: port fe800000000000000000000000000103: no answer from LID 3")
			check.That(t, time.Since(start) < 5600*time.Millisecond, "it took %v", time.Since(start))
		})
	}
}

func TestOneLostLookupHidesNoOtherButASilentSAEndsTheScan(t *testing.T) {
	for lost, want := range map[mad.LID]string{
		3: "scan a: LID 3: ask the subnet manager: no answer", 60: "scan a: the subnet manager has stopped answering",
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newFabric(t, 58, 0)
			start := time.Now()
			f.requests(func(m *ib.MAD) bool {
				var path ib.PathRecord
				return m.Attribute == ib.AttrPathRecord && path.Parse(m.Data[ib.SAHeaderLen:]) == nil && path.DLID <= lost
			})
			targets, failures := f.agent(ioc.AgentConfig{}).Scan(t.Context())
			check.Equal(t, len(targets), int(60-lost))
			check.ErrorHas(t, failures[len(failures)-1], want)
			check.That(t, time.Since(start) < 11*time.Second, "it took %v", time.Since(start))
		})
	}
}

func TestTopspinIsGreetedFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFabric(t, 2, 0)
		f.nodes[1].GUID = 0x0005ad0000aa0009
		var got []string
		f.SetFilter(func(_, to mad.LID, m *ib.MAD) bool {
			var info ib.ClassPortInfo
			if m.Class == ib.ClassDM && m.Method == ib.MethodSet && info.Parse(m.Data[40:]) == nil {
				got = append(got, fmt.Sprint(to, m.Attribute, info.TrapLID, info.TrapGID))
			} else if to == 4 && m.Attribute == ib.AttrIOUnitInfo {
				got = append(got, "query")
			}
			return false
		})
		targets, _ := f.agent(ioc.AgentConfig{}).Scan(t.Context())
		check.Equal(t, len(targets), 2) // although it refused the Set
		check.DeepEqual(t, got, []string{"4 1 2 fe800000000000000000000000000102", "query"})
	})
}
