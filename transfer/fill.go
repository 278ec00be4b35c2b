package transfer

import "github.com/pureverbs/pureverbs/work"

// A template is what some consecutive work requests have in common. Their addresses are offsets into its two regions.
type template struct {
	id            uint64
	op            work.Op
	route         int
	longest       uint64
	local, remote regionKey
}

// fill turns the start of a span into work requests in l.sends, removes that part from the span, and returns the number
// of requests. It stops before a route that prefers other links, or that has no keys for this link.
func (l *link) fill(b *Batch, s *span) (count int) {
	t := template{id: l.nextID(), route: b.requests[s.request].route}
	first, budget := t.route, min(s.bytes, l.slice)
	for count < len(l.sends) && budget > 0 {
		next := &b.requests[s.request]
		t.route = next.route
		r := &b.routes[t.route]
		if t.route != first && (l.peer.pulls && !r.read || r.placement() != b.routes[first].placement()) {
			break
		}
		registered, remote := r.local.registrations[l.rail.own].Load(), &r.remote.keys[l.rail.theirs].keyTable
		if registered == nil || len(remote.regions) == 0 {
			break
		}
		local := &registered.local
		t.op, t.longest = work.OpWrite, l.longestWrite
		if r.read {
			t.op, t.longest = work.OpRead, l.longestRead
		}

		if s.offset == 0 && len(local.regions) == 1 && len(remote.regions) == 1 {
			t.local, t.remote = local.regions[0], remote.regions[0]
			if whole, left := l.encodeRun(&t, b.requests[s.request:], count, budget); whole > 0 {
				s.request, s.bytes = s.request+whole, s.bytes-(budget-left)
				count, budget = count+whole, left
				continue
			}
		}
		// The request may need slicing.
		length := min(next.length-s.offset, s.bytes, t.longest, l.slice)
		t.local, length = local.locate(next.local+s.offset, length)
		t.remote, length = remote.locate(next.remote+s.offset, length)
		if length > budget {
			break
		}
		l.encodeRun(&t, []request{{length: length, route: t.route}}, count, budget)
		s.take(length, next.length)
		count, budget = count+1, budget-length
	}
	return count
}

// encodeRun writes requests into l.sends from index at on, for as long as they fit the template and the budget of
// bytes. Its loop runs for every request, and therefore makes no call.
func (l *link) encodeRun(t *template, requests []request, at int, budget uint64) (count int, left uint64) {
	sends := l.sends[at:]
	requests = requests[:min(len(requests), len(sends))]
	sends, sges := sends[:len(requests)], l.sges[at:][:len(requests)]
	for i := range requests {
		r := &requests[i]
		length := r.length
		if length > budget || length > t.longest || r.route != t.route {
			return i, budget
		}
		budget -= length
		sge := &sges[i]
		sge.Len = uint32(length)
		sge.Addr = t.local.addr + r.local
		sge.Key = t.local.key
		send := &sends[i]
		send.Remote.Addr = t.remote.addr + r.remote
		send.Remote.Key = t.remote.key
		send.ID = t.id
		send.Op = t.op
	}
	return len(requests), budget
}

// locate returns the address and key of an offset, and how much of length lies in the same region.
func (t *keyTable) locate(offset, length uint64) (regionKey, uint64) {
	region, within := t.regions[offset>>t.shift], offset&(1<<t.shift-1)
	return regionKey{region.addr + within, region.key}, min(length, 1<<t.shift-within)
}
