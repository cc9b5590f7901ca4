//! Decides whether an exec's command is to be hung up, and gives the orders for that.

use super::command::{Command, Order, Signaller};
use super::engine::{Abandonment, Plan};
use super::mailbox::Finding;
use crate::model::Fate;
use crate::policy::{Abandoned, Rule};

/// It lasts until the session leaves the kubelet.
pub struct Custody {
    command: Command,
    signaller: Signaller,
    wish: Wish,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wish {
    Keep,
    /// A rule would hang it up, but for `--observe`.
    Observe,
    ByRule,
    /// This outranks any rule, and `--observe`.
    ByOperator,
}

impl Custody {
    pub fn new(command: Command, signaller: Signaller) -> Self {
        Self { command, signaller, wish: Wish::Keep }
    }

    pub fn follow_rule(&mut self, rule: Option<&Rule>) {
        self.set_wish(match rule.map_or(Abandoned::Keep, |rule| rule.abandoned) {
            _ if self.wish == Wish::ByOperator => Wish::ByOperator,
            Abandoned::Keep => Wish::Keep,
            Abandoned::HangUp if self.signaller.observes => Wish::Observe,
            Abandoned::HangUp => Wish::ByRule,
        });
    }

    pub fn follow_operator(&mut self) {
        self.set_wish(Wish::ByOperator);
    }

    pub fn plan(&self) -> Plan {
        if !self.hangs_up() {
            return Plan::Keep;
        }
        match self.command.mailbox.finding() {
            Some(Finding::Pending) if self.command.about.target.tty => Plan::Tag,
            Some(Finding::Pending | Finding::Found) | None => Plan::Signal,
            Some(Finding::Failed) => Plan::LeaveToRuntime,
        }
    }

    /// `None` for a command that has ended.
    pub fn end(mut self, abandonment: Option<Abandonment>) {
        match (abandonment, self.wish) {
            (None, _) => {
                self.set_wish(Wish::Keep);
                self.command.mailbox.set_verdict(Fate::Ended.into());
            }
            (Some(_), Wish::Keep) => self.command.conclude(Fate::Kept.into(), None),
            (Some(_), Wish::Observe) => self.command.conclude(Fate::Observed.into(), None),
            (Some(when), Wish::ByRule | Wish::ByOperator) => {
                self.send(Order::HangUp(self.command.session, when))
            }
        }
    }

    fn hangs_up(&self) -> bool {
        matches!(self.wish, Wish::ByRule | Wish::ByOperator)
    }

    fn set_wish(&mut self, wish: Wish) {
        let before = self.hangs_up();
        self.wish = wish;
        match (before, self.hangs_up()) {
            (false, true) => {
                self.command.mailbox.set_finding(Finding::Pending);
                self.send(Order::Find(self.command.clone()));
            }
            (true, false) => self.send(Order::Forget(self.command.session)),
            (false, false) | (true, true) => {}
        }
    }

    fn send(&self, order: Order) {
        // With that thread gone, nothing is signalled.
        let _ = self.signaller.orders.send(order);
    }
}
