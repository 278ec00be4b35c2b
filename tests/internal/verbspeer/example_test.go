package verbspeer_test

import (
	"testing"

	"github.com/pureverbs/pureverbs/tests/internal/verbspeer"
)

func ExampleStart() {
	var t *testing.T // that of a test in a guest

	peer := verbspeer.Start(t)
	peer.Ask("open size=4096", "ok .*")
	peer.Ask("store offset=0 value=7", "ok")
	peer.Ask("load offset=0", "ok value=7")
}
