package mesh

// MaxUnread is maxUnread.
const MaxUnread = maxUnread

// Withdraw takes back all the mail that a member has not read.
func (t *Team) Withdraw(rank int) { t.send(rank, frameWithdraw, nil) }

// Remnants counts what the mesh holds for calls and objects.
func (m *Mesh) Remnants() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	count := len(m.collectives) + len(m.subscribers) + len(m.pairing) + len(m.ownChannels)
	for _, p := range m.peers {
		count += len(p.mail.all()) + p.unread
	}
	return count
}
