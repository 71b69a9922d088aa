package ibsrp

import (
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestAnOutageOverRDMACMBeginsWithTheDisconnect(t *testing.T) {
	began := time.Unix(100, 0)
	e := Events{}.after(began, "received DREQ").after(began.Add(5*time.Second), "reconnect attempt 1 failed (-111)")
	check.Equal(t, e.Lost, began)
	check.Equal(t, e.WhyLost(Session{}), "the target refuses the TCP connection of each reconnect")
}
