package pci

import (
	"encoding/json"
	"fmt"
	"net"
	"testing"
)

func TestExchangeSkipsWhatAKilledCallerLeft(t *testing.T) {
	guest, model := net.Pipe()
	defer guest.Close()
	go func() {
		defer model.Close()
		var request message[string]
		if json.NewDecoder(model).Decode(&request) == nil {
			fmt.Fprintf(model, "half\"]}\n{\"id\":%d,\"error\":\"stale\"}\n{\"id\":%d,\"body\":true}\n", request.ID+1, request.ID)
		}
	}()
	if reply, err := Exchange[bool](guest, "question"); err != nil || !reply {
		t.Errorf("got %+v, %v", reply, err)
	}
}
