package check

import "testing"

// meetings returns how often each pair meets, and checks that the two hosts of a pair agree on it.
func meetings(t *testing.T, s schedule) map[[2]int]int {
	met := map[[2]int]int{}
	for round := range s.rounds() {
		for host := range s.hosts {
			partner := s.partner(round, host)
			if partner != nobody && (partner == host || s.partner(round, partner) != host) {
				t.Fatalf("%+v: in round %d, host %d has the partner %d, which has %d", s, round, host, partner, s.partner(round, partner))
			}
			if partner > host {
				met[[2]int{host, partner}]++
			}
		}
	}
	return met
}

func TestRoundsGrowNoFasterThanHosts(t *testing.T) {
	sizes := []int{255, 256}
	for hosts := 2; hosts <= 40; hosts++ {
		sizes = append(sizes, hosts)
	}
	for _, hosts := range sizes {
		s := schedule{hosts: hosts}
		met, total := meetings(t, s), 0
		for _, times := range met {
			total += times
		}
		if pairs := hosts * (hosts - 1) / 2; s.rounds() > hosts || len(met) != pairs || total != pairs {
			t.Errorf("%d hosts take %d rounds, in which %d of %d pairs meet %d times", hosts, s.rounds(), len(met), pairs, total)
		}
	}
}

func TestQuickGivesEachHostTwoPartnersInThreeRounds(t *testing.T) {
	for hosts := 3; hosts <= 200; hosts++ {
		s := schedule{hosts: hosts, quick: true}
		partners := make([]int, hosts)
		for pair := range meetings(t, s) {
			partners[pair[0]]++
			partners[pair[1]]++
		}
		for host, count := range partners {
			if count != 2 || s.rounds() > 3 {
				t.Fatalf("of %d hosts, host %d has %d partners in %d rounds", hosts, host, count, s.rounds())
			}
		}
	}
}
