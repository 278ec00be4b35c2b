// Package s3sdk tests package s3rdma between minio-go and rclone's gofakes3, with signed requests.
// It is a module of its own, to keep those two from the library's users.
package s3sdk
