package check

// A schedule says which hosts test each other in which round. It numbers the hosts from 0.
// In a round, each host has at most one partner.
type schedule struct {
	hosts int
	quick bool
}

const nobody = -1

// samples reports whether the schedule leaves pairs out. With three hosts, two partners each are all there are.
func (s schedule) samples() bool { return s.quick && s.hosts > 3 }

func (s schedule) rounds() int {
	switch {
	case s.hosts < 2:
		return s.hosts
	case s.samples():
		return 2 + s.hosts%2
	}
	return s.hosts - 1 + s.hosts%2
}

// partner returns the host that another tests in a round, or nobody. A lone host is its own partner.
func (s schedule) partner(round, host int) int {
	if s.hosts == 1 {
		return host
	}
	if s.samples() {
		return s.ringPartner(round, host)
	}
	// A round-robin tournament: two hosts meet in the round that is their sum, modulo the odd number of rounds.
	// That leaves one host over in each round, which meets the last host if their number is even.
	rounds := s.rounds()
	if host == rounds {
		return round * (rounds + 1) / 2 % rounds
	}
	other := (round - host + rounds) % rounds
	if other != host {
		return other
	}
	if s.hosts > rounds {
		return rounds
	}
	return nobody
}

// ringPartner gives each host two partners, which is enough to tell a broken host from a sound one.
// The ring alternates between the lower and the upper half of the hosts, so its pairs tend to be on different switches.
func (s schedule) ringPartner(round, host int) int {
	half, last := (s.hosts+1)/2, s.hosts-1
	position := 2 * host
	if host >= half {
		position = 2*(host-half) + 1
	}
	// The link from a position to the next has the round of its parity. An odd ring needs a third round to close.
	roundOf := func(from int) int {
		if from == last && s.hosts%2 == 1 {
			return 2
		}
		return from % 2
	}
	other := (position + last) % s.hosts
	if roundOf(position) == round {
		other = (position + 1) % s.hosts
	} else if roundOf(other) != round {
		return nobody
	}
	return other/2 + other%2*half
}
