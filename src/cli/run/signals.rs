//! What signals mean to `run`. Its commands have process groups of their own, so the terminal's
//! keys reach only us, and we must not end while one of them runs.

use std::io::{self, IsTerminal};

use nix::sys::signal::Signal::SIGTSTP;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::cli::{Failure, Result, meter::Screen};

/// The ways to stop, from the gentlest. Each is pulled with those before it.
#[derive(Default)]
pub(super) struct Brakes {
    /// Take no more nodes, and finish those that have been granted.
    pub no_more: CancellationToken,
    /// Begin no more commands, and let those that run finish.
    pub interrupted: CancellationToken,
    /// Stop those too.
    pub stop: CancellationToken,
}

pub(super) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    quit: Signal,
    hangup: Signal,
    suspend: Signal,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let catch = |kind| {
            signal(kind).map_err(|error| Failure::new(format!("can't catch signals: {error}")))
        };
        Ok(Self {
            interrupt: catch(SignalKind::interrupt())?,
            terminate: catch(SignalKind::terminate())?,
            quit: catch(SignalKind::quit())?,
            hangup: catch(SignalKind::hangup())?,
            suspend: catch(SignalKind::from_raw(SIGTSTP as i32))?,
        })
    }

    /// Pulls the brakes as signals come.
    pub async fn pull(mut self, brakes: &Brakes, screen: &Screen) -> ! {
        // Under nohup it is not, and a hangup then means nothing.
        let is_watched = io::stderr().is_terminal();
        let mut was_interrupted = false;
        loop {
            // To stop an upgrade halfway can do more harm than to finish it. But SIGKILL follows
            // a supervisor's SIGTERM, so there is no time for that.
            let stop_now = tokio::select! {
                _ = self.interrupt.recv() => std::mem::replace(&mut was_interrupted, true),
                _ = self.hangup.recv(), if is_watched => false,
                _ = self.terminate.recv() => true,
                _ = self.quit.recv() => true,
                _ = self.suspend.recv() => {
                    screen.note("not suspending: the commands would go on with nobody to renew");
                    continue;
                }
            };
            brakes.no_more.cancel();
            brakes.interrupted.cancel();
            if stop_now {
                brakes.stop.cancel();
                screen.note("interrupted; stopping the commands that run");
            } else {
                screen.note("interrupted; commands that run may finish. Ctrl-C again stops them");
            }
        }
    }
}
