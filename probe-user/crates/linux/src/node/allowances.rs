//! ENA's counters of packets that AWS dropped for exceeding an allowance.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use super::{ethtool, network};

/// The counters are read every few seconds, and listing the devices dumps every pod's veth.
const LISTED_FOR: Duration = Duration::from_secs(60);

type Counts = BTreeMap<String, u64>;

#[derive(Default)]
pub struct Allowances {
    listed: Option<Instant>,
    /// The last reading of each physical device.
    devices: BTreeMap<String, Counts>,
    risen: Counts,
}

impl Allowances {
    /// How far each counter has risen under our eyes, so that a new device's past is not taken for news.
    pub fn read(&mut self) -> io::Result<Counts> {
        if self.listed.is_none_or(|at| at.elapsed() >= LISTED_FOR) {
            let links = network::links()?.into_iter();
            self.list(
                links.filter(|link| link.kind.is_empty() && link.up && !link.loopback).map(|link| link.name),
            );
        }
        Ok(self.take(|device| ethtool::statistics(device).unwrap_or_default()))
    }

    fn list(&mut self, names: impl Iterator<Item = String>) {
        let mut former = std::mem::take(&mut self.devices);
        self.devices =
            names.map(|name| former.remove_entry(&name).unwrap_or((name, Counts::new()))).collect();
        self.listed = Some(Instant::now());
    }

    fn take(&mut self, statistics: impl Fn(&str) -> Vec<(String, u64)>) -> Counts {
        for (device, last) in &mut self.devices {
            for (name, value) in statistics(device) {
                if name.ends_with("_allowance_exceeded") {
                    let before = last.insert(name.clone(), value).unwrap_or(value);
                    *self.risen.entry(name).or_default() += value.saturating_sub(before);
                }
            }
        }
        self.risen.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rises_on_known_devices_count() {
        const NAME: &str = "linklocal_allowance_exceeded";
        let mut allowances = Allowances::default();
        let mut read = |devices: &[(&str, u64)]| {
            allowances.list(devices.iter().map(|(name, _)| name.to_string()));
            let values = BTreeMap::from_iter(devices.iter().copied());
            allowances.take(|device| vec![(NAME.to_owned(), values[device])])[NAME]
        };
        assert_eq!(read(&[("ens5", 40)]), 0);
        assert_eq!(read(&[("ens5", 40), ("ens6", 900)]), 0);
        assert_eq!(read(&[("ens5", 43), ("ens6", 901)]), 4);
        assert_eq!(read(&[("ens5", 43)]), 4);
    }
}
