// Package infiniband tests the library and the command on two modelled cards whose ports are
// InfiniBand, and have no IP address unless a test gives them one.
package infiniband
