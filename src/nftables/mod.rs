//! As much of nftables as the redirect and the takeover need.
//!
//! We speak netlink ourselves, so that a node needs no `nft` and the image nothing but our binary.

mod expression;
mod log;
mod netlink;
mod table;

pub use expression::{Family, MARK, NftRule, Party};
pub use log::LogGroup;
pub use netlink::{Attributes, Message, Netfilter};
pub use table::{Key, TABLE_PREFIX, TableName};
