package pci

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
)

// A message is one line of JSON on a model's control port. A reply has the ID of its request.
type message[Body any] struct {
	ID    uint64
	Error string `json:",omitzero"`
	Body  Body
}

// Call sends a request from a guest to the model behind a port, and waits for its reply.
// Any number of goroutines and processes may call at once.
func Call[Reply, Request any](portName string, request Request) (reply Reply, err error) {
	err = withPort(portName, func(port io.ReadWriter) error {
		reply, err = Exchange[Reply](port, request)
		return err
	})
	return reply, err
}

// Exchange is Call over any channel.
func Exchange[Reply, Request any](channel io.ReadWriter, request Request) (none Reply, err error) {
	id := rand.Uint64()
	if err := json.NewEncoder(channel).Encode(message[Request]{ID: id, Body: request}); err != nil {
		return none, err
	}
	for lines := bufio.NewReaderSize(channel, 64<<10); ; {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return none, err
		}
		// A caller that was killed may have left all or part of its reply unread.
		var reply message[Reply]
		if json.Unmarshal(line, &reply) != nil || reply.ID != id {
			continue
		}
		if reply.Error != "" {
			return none, errors.New(reply.Error)
		}
		return reply.Body, nil
	}
}

// Serve answers requests in a model, until the channel ends. It calls handle with the lock.
func Serve[Request, Reply any](channel io.ReadWriter, lock sync.Locker, handle func(Request) (Reply, error)) {
	for lines := bufio.NewReader(channel); ; {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return
		}
		var request message[Request]
		var reply message[Reply]
		err = json.Unmarshal(line, &request)
		if err == nil {
			lock.Lock()
			reply.Body, err = handle(request.Body)
			lock.Unlock()
		}
		reply.ID = request.ID
		if err != nil {
			reply.Error = err.Error()
		}
		if json.NewEncoder(channel).Encode(reply) != nil {
			return
		}
	}
}
