package localport

// Renewed returns the ports as they are now, for a process that has had p for long. The caller must close them.
func (p *Ports) Renewed() (*Ports, error) { return New(p.cfg, p.env) }
