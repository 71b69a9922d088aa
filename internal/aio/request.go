// Package aio lets a frontend do I/O without switching goroutines. A [Request] needs no goroutine unless it fails or
// has to wait. A [Driver] lets the frontend's own thread send the commands and read the socket.
package aio

// Request is a read or a plain write.
type Request struct {
	Data   []byte
	Offset int64
	Write  bool
	// Queue is the frontend's queue, which chooses the channel.
	Queue int
	// Driver, if set, runs on the goroutine that starts the request, and will send it.
	Driver *Driver
	// Done is called once for each start, on any goroutine, and must not block. If rest is nil, the request has
	// succeeded. If not, Done must not call the disk, and a goroutine that may wait must call rest for the result.
	Done func(rest func() error)
}

// Starter is a disk that takes requests.
type Starter interface {
	// Start starts r, unless that would take a wait, or the disk never takes r as one command.
	// The caller then makes a blocking call. Start may call r.Done before it returns.
	Start(r *Request) bool
}
