package engine

// Unacknowledged returns how many of the last messages the peer is not known to have.
// The end of messages that Shutdown sends does not count.
func (c *Conn) Unacknowledged() (messages int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// No request is staged after one has failed, so the slots still describe them all.
	for number := c.succeeded.Load(); number < c.staged; number++ {
		if c.slot(number).isMessage {
			messages++
		}
	}
	if c.ending.staged && !c.ending.delivered {
		messages--
	}
	return max(messages, 0)
}
