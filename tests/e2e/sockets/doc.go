// Package sockets tests package socket with bulk data, packet loss and other programs, and measures it beside rsockets.
package sockets
