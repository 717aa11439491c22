//! Faults that a user can ask for, and how they are written.

use serde::{Deserialize, Serialize};
use std::str::FromStr;
use std::time::Duration;
use wire::{Qpn, Status};

pub const FORMS: &str = "\
  drop=P%                 lose that share of the packets that arrive
  corrupt=P%              damage them, so that they fail the ICRC
  duplicate=P%            deliver them twice
  reorder=P%              let the next packet overtake them
  delay=TIME              hold every packet back, such as 500us, 20ms or 1s
  drop-after=N            lose everything after N packets
  port=down|up            take the host's port down, or bring it back
  link=NODE/PORT:down|up  pull or plug a cable of the topology
  qp=QP|any:STATUS        fail a QP's next send request, such as qp=0x4001:RETRY_EXC_ERR
  qp=QP|any               break a QP at once, with a fatal event
  cq-error[=QP]           break every completion queue, or that of one QP's sends
  fatal                   break the device
  call=VERB:N[:ERRNO]     fail the Nth call of a verb, such as call=ibv_reg_mr:3:ENOMEM
  clear                   end all faults but those of ports and links
Any but port, link and clear can end in @N, to start once a process has received N packets.";

const LONGEST_DELAY: Duration = Duration::from_secs(60);

const ERRNOS: [(&str, i32); 9] = [
    ("EAGAIN", libc::EAGAIN),
    ("EBUSY", libc::EBUSY),
    ("EFAULT", libc::EFAULT),
    ("EINVAL", libc::EINVAL),
    ("EIO", libc::EIO),
    ("ENODEV", libc::ENODEV),
    ("ENOMEM", libc::ENOMEM),
    ("EOPNOTSUPP", libc::EOPNOTSUPP),
    ("EPERM", libc::EPERM),
];

/// The verbs that a fault can fail.
pub const VERBS: [&str; 22] = [
    "ibv_alloc_dm",
    "ibv_alloc_mw",
    "ibv_alloc_pd",
    "ibv_attach_mcast",
    "ibv_create_ah",
    "ibv_create_comp_channel",
    "ibv_create_cq",
    "ibv_create_qp",
    "ibv_create_srq",
    "ibv_dealloc_pd",
    "ibv_dereg_mr",
    "ibv_destroy_cq",
    "ibv_destroy_qp",
    "ibv_modify_qp",
    "ibv_open_device",
    "ibv_poll_cq",
    "ibv_post_recv",
    "ibv_post_send",
    "ibv_post_srq_recv",
    "ibv_query_qp",
    "ibv_reg_mr",
    "ibv_req_notify_cq",
];

/// A probability, in parts per million.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chance(pub u32);

impl Chance {
    pub const CERTAIN: Self = Self(1_000_000);
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    Drop(Chance),
    Corrupt(Chance),
    Duplicate(Chance),
    Reorder(Chance),
    Delay(Duration),
    /// Without a node, it is that of the host in question.
    Link {
        node: Option<String>,
        port: u8,
        up: bool,
    },
    /// `None` stands for any QP.
    Qp {
        qp: Option<Qpn>,
        status: Option<Status>,
    },
    CqError {
        qp: Option<Qpn>,
    },
    Fatal,
    Call {
        verb: String,
        nth: u64,
        errno: i32,
    },
    Clear,
}

/// A fault, and how many packets a process receives before it starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub fault: Fault,
    pub after: u64,
}

impl Spec {
    /// Whether it needs all traffic to travel as single packets.
    pub fn concerns_packets(&self) -> bool {
        use Fault::{Corrupt, Delay, Drop, Duplicate, Reorder};
        self.after > 0
            || matches!(self.fault, Drop(_) | Corrupt(_) | Duplicate(_) | Reorder(_) | Delay(_))
    }
}

/// What the daemon tells a member about faults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    pub specs: Vec<Spec>,
    pub seed: u64,
    /// Some member's faults concern packets, so all must send them one MTU at a time.
    pub concern_packets: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}. The accepted forms are:\n  {FORMS}")]
pub struct BadSpec(String);

impl FromStr for Spec {
    type Err = BadSpec;

    fn from_str(text: &str) -> Result<Self, BadSpec> {
        parse(text.trim()).map_err(BadSpec)
    }
}

fn parse(text: &str) -> Result<Spec, String> {
    // A node's name may hold any character.
    if let Some(value) = text.strip_prefix("link=") {
        let parts =
            value.rsplit_once(':').and_then(|(end, state)| Some((end.rsplit_once('/')?, state)));
        let ((node, port), state) =
            parts.ok_or("a link is written NODE/PORT:down or NODE/PORT:up")?;
        let fault = Fault::Link { node: Some(node.into()), port: number(port)?, up: is_up(state)? };
        return Ok(Spec { fault, after: 0 });
    }
    let (text, after) = split(text, '@');
    let fault = match (split(text, '='), after) {
        (("drop", Some(value)), _) => Fault::Drop(chance(value)?),
        (("corrupt", Some(value)), _) => Fault::Corrupt(chance(value)?),
        (("duplicate", Some(value)), _) => Fault::Duplicate(chance(value)?),
        (("reorder", Some(value)), _) => Fault::Reorder(chance(value)?),
        (("delay", Some(value)), _) => Fault::Delay(duration(value)?),
        (("drop-after", Some(count)), None) => {
            return Ok(Spec { fault: Fault::Drop(Chance::CERTAIN), after: number(count)? });
        }
        (("port", Some(state)), None) => Fault::Link { node: None, port: 1, up: is_up(state)? },
        (("qp", Some(value)), _) => {
            let (qp, name) = split(value, ':');
            Fault::Qp { qp: qp_number(qp)?, status: name.map(status).transpose()? }
        }
        (("cq-error", qp), _) => Fault::CqError { qp: qp_number(qp.unwrap_or("any"))? },
        (("fatal", None), _) => Fault::Fatal,
        (("call", Some(value)), _) => call(value)?,
        (("clear", None), None) => Fault::Clear,
        _ => return Err("this is no fault".into()),
    };
    Ok(Spec { fault, after: after.map_or(Ok(0), number)? })
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator)
        .map_or((text, None), |(left, right)| (left.trim(), Some(right.trim())))
}

/// Reads a decimal number, or a hexadecimal one after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let value = hexadecimal.map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    let value = value.map_err(|_| format!("{text:?} is not a whole number"))?;
    value.try_into().map_err(|_| format!("{text} is too large"))
}

fn chance(text: &str) -> Result<Chance, String> {
    let percent = text.strip_suffix('%').and_then(|digits| digits.trim().parse::<f64>().ok());
    let percent = percent.filter(|&percent| percent == 0.0 || (0.0001..=100.0).contains(&percent));
    let percent = percent.ok_or_else(|| format!("{text:?} is not 0% or from 0.0001% to 100%"))?;
    Ok(Chance((percent * 1e4).round() as u32))
}

fn duration(text: &str) -> Result<Duration, String> {
    [("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)]
        .into_iter()
        .find_map(|(unit, seconds)| {
            Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds)
        })
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|&delay| delay <= LONGEST_DELAY)
        .ok_or_else(|| format!("{text:?} is not a time in us, ms or s, up to {LONGEST_DELAY:?}"))
}

fn is_up(state: &str) -> Result<bool, String> {
    match state {
        "up" | "down" => Ok(state == "up"),
        _ => Err(format!("{state:?} is neither down nor up")),
    }
}

fn qp_number(text: &str) -> Result<Option<Qpn>, String> {
    if text == "any" {
        return Ok(None);
    }
    let value = number(text)?;
    (Qpn::new(value).get() == value)
        .then_some(Some(Qpn::new(value)))
        .ok_or_else(|| format!("{text} is too large for a QP number"))
}

fn status(name: &str) -> Result<Status, String> {
    let errors = Status::ALL.iter().filter(|&&status| status != Status::Success);
    let name = name.to_ascii_uppercase();
    choose(name.trim_start_matches("IBV_WC_"), errors.map(|&status| (status.name(), status)))
}

fn call(text: &str) -> Result<Fault, String> {
    let (verb, rest) = split(text, ':');
    let (nth, errno) = split(rest.ok_or("a call is written VERB:N")?, ':');
    Ok(Fault::Call {
        verb: choose(verb, VERBS.into_iter().zip(VERBS))?.into(),
        nth: Some(number(nth)?).filter(|&nth| nth > 0).ok_or("calls are counted from 1")?,
        errno: choose(&errno.unwrap_or("ENOMEM").to_ascii_uppercase(), ERRNOS.into_iter())?,
    })
}

fn choose<'a, T>(
    wanted: &str,
    choices: impl Iterator<Item = (&'a str, T)> + Clone,
) -> Result<T, String> {
    choices.clone().find(|(name, _)| *name == wanted).map(|(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.map(|(name, _)| name).collect();
        format!("{wanted:?} is not one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let qp = Some(Qpn::new(0x4001));
        for (text, fault, after) in [
            (" drop = 2.5 % ", Fault::Drop(Chance(25_000)), 0),
            ("corrupt=0.0001%@7", Fault::Corrupt(Chance(1)), 7),
            ("duplicate=100%", Fault::Duplicate(Chance::CERTAIN), 0),
            ("reorder=0%", Fault::Reorder(Chance(0)), 0),
            ("delay=1.5ms", Fault::Delay(Duration::from_micros(1500)), 0),
            ("drop-after=1000", Fault::Drop(Chance::CERTAIN), 1000),
            ("port=down", Fault::Link { node: None, port: 1, up: false }, 0),
            (
                "link=a@b:c/d/3:up",
                Fault::Link { node: Some("a@b:c/d".into()), port: 3, up: true },
                0,
            ),
            (
                "qp=0x4001:ibv_wc_retry_exc_err",
                Fault::Qp { qp, status: Some(Status::RetryExceeded) },
                0,
            ),
            ("qp=any@5", Fault::Qp { qp: None, status: None }, 5),
            ("cq-error=16385", Fault::CqError { qp }, 0),
            ("fatal@0x10", Fault::Fatal, 16),
            (
                "call=ibv_reg_mr:3",
                Fault::Call { verb: "ibv_reg_mr".into(), nth: 3, errno: libc::ENOMEM },
                0,
            ),
            ("clear", Fault::Clear, 0),
        ] {
            assert_eq!(text.parse(), Ok(Spec { fault, after }), "{text}");
        }
    }

    #[test]
    fn a_wrong_spec_is_refused_with_its_cause_and_the_forms() {
        for (text, cause) in [
            ("", "no fault"),
            ("drop=0.02", "is not 0% or from"),
            ("drop=NaN%", "is not 0% or from"),
            ("drop=101%", "is not 0% or from"),
            ("delay=5", "is not a time"),
            ("delay=-1s", "is not a time"),
            ("port=down@3", "no fault"),
            ("link=leaf/256:down", "too large"),
            ("qp=0x1000000", "too large for a QP number"),
            ("qp=1:SUCCESS", "not one of LOC_LEN_ERR"),
            ("call=ibv_reg:1", "not one of ibv_"),
            ("call=ibv_reg_mr:0", "counted from 1"),
        ] {
            let message = text.parse::<Spec>().unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains("drop=P%"), "{message}");
        }
    }
}
