package api

// OpDrain moves the session Name off the ports in the table of drains. If no other path works it fails, unless Force
// is set. With Port it changes nothing, and only fails if the session could not do without that port.
// A daemon of the first release lacks it.
const OpDrain Operation = "drain"
