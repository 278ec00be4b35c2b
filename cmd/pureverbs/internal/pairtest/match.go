package pairtest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/pureverbs/pureverbs/internal/engine/session"
)

// A route is a rail as the leader has chosen it.
type route struct {
	Leader   routeEnd `json:"leader"`
	Follower routeEnd `json:"follower"`
	PKey     uint16   `json:"pkey"`

	way session.Way // known to the leader only
}

type routeEnd struct {
	Port string     `json:"port"`
	GID  netip.Addr `json:"gid"`
}

// routeBetween returns the way that the library would take. Its rating is 0 if there is none.
func routeBetween(own, theirs offer) (r route, err error) {
	if !own.usable() || !theirs.usable() || own.LinkLayer != theirs.LinkLayer {
		return r, nil
	}
	way, err := own.ends.WayTo(theirs.Advert)
	return route{routeEnd{own.Name, way.Source.Addr}, routeEnd{theirs.Name, way.Peer}, way.PKey, way}, err
}

// matchRails gives every port of both hosts a rail. A port that has the same name on both hosts is
// expected to work: it is a failure if one of the two is down, or if neither reaches the other host.
func matchRails(own, theirs []offer) (routes []route, results []Result, err error) {
	if len(own) == 0 || len(theirs) == 0 {
		return nil, nil, errNoPorts
	}
	candidates, err := likelyRoutes(own, theirs)
	if err != nil {
		return nil, nil, err
	}
	ownDone, theirsDone := map[string]bool{}, map[string]bool{}
	for _, a := range own {
		if j := namesake(theirs, a.Name); j >= 0 && a.usable() != theirs[j].usable() {
			failure := Failure{Cause: CauseDown, Detail: cmp.Or(a.Error, theirs[j].Error), AtLeader: !a.usable()}
			results = append(results, untested(a, theirs[j], failure))
			ownDone[a.Name], theirsDone[a.Name] = true, true
		}
	}
	// Ports first get a counterpart to themselves. Those that are left over then share one.
	for _, share := range []bool{false, true} {
		for _, c := range candidates {
			ownFree, theirsFree := !ownDone[c.Leader.Port], !theirsDone[c.Follower.Port]
			if ownFree && theirsFree || share && (ownFree || theirsFree) {
				routes = append(routes, c)
				ownDone[c.Leader.Port], theirsDone[c.Follower.Port] = true, true
			}
		}
	}
	for _, a := range own {
		if j := namesake(theirs, a.Name); j >= 0 && a.usable() && (!ownDone[a.Name] || !theirsDone[a.Name]) {
			results = append(results, noRoute(a, theirs[j]))
		}
	}
	if len(routes)+len(results) == 0 {
		results = append(results, noRoute(own[0], theirs[0]))
	}
	slices.SortStableFunc(routes, func(a, b route) int { return namesake(own, a.Leader.Port) - namesake(own, b.Leader.Port) })
	return routes, results, nil
}

// likelyRoutes returns the routes between any two ports, the best first. Clusters cable ports of one name,
// or else of one position, to the same rail. Only between those is a guess worth the time that it takes to fail.
func likelyRoutes(own, theirs []offer) ([]route, error) {
	const sameName, samePosition, unrelated = 0, 1, 2
	var byKinship [unrelated + 1][]route
	for i, a := range own {
		for j, b := range theirs {
			r, err := routeBetween(a, b)
			if err != nil {
				return nil, err
			}
			kinship := unrelated
			if a.Name == b.Name {
				kinship = sameName
			} else if i == j && namesake(theirs, a.Name) < 0 && namesake(own, b.Name) < 0 {
				kinship = samePosition
			}
			if r.way.Rating > 0 && (kinship != unrelated || !r.way.IsGuess()) {
				byKinship[kinship] = append(byKinship[kinship], r)
			}
		}
	}
	routes := slices.Concat(byKinship[:]...)
	slices.SortStableFunc(routes, func(a, b route) int { return cmp.Compare(b.way.Rating, a.way.Rating) })
	return routes, nil
}

// matchOwnPorts pairs each usable port of one host with itself, and with the next one that it may reach.
func matchOwnPorts(own, _ []offer) (routes []route, results []Result, _ error) {
	for i, a := range own {
		for j, b := range own[i:] {
			r, err := routeBetween(a, b)
			if err != nil {
				return nil, nil, err
			}
			if r.way.Rating > 0 && (j == 0 || !r.way.IsGuess()) {
				routes = append(routes, r)
				if j > 0 {
					break
				}
			} else if j == 0 && a.usable() {
				results = append(results, noRoute(a, a))
			}
		}
	}
	return routes, results, nil
}

func noRoute(own, theirs offer) Result {
	return untested(own, theirs, Failure{Cause: CauseNoRoute, Detail: fmt.Sprintf("%s and %s have no network in common", own.summary(), theirs.summary())})
}

func untested(own, theirs offer, failure Failure) Result {
	failure.Test, failure.Remedy = "match ports", remedy(failure.Cause, cmp.Or(own.LinkLayer, theirs.LinkLayer))
	return Result{LeaderPort: own.Name, FollowerPort: theirs.Name, Failures: []Failure{failure}}
}
