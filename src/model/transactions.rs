//! The numbers by which change streams know the proxies' own transactions. They lie far beyond any driver's count.

/// Transactions in which a proxy moves or removes documents for its own ends are numbered from here. Streams leave their
/// events out.
pub const OWN_TRANSACTIONS: i64 = 0x6d72_6f6c << 32;
/// Those in which it makes a client's write are numbered from here, up to [`OWN_TRANSACTIONS`]. Streams show their events
/// as those of a write outside any transaction.
pub const SHOWN_TRANSACTIONS: i64 = 0x6d00_0000 << 32;
/// The last part of that range is for those that remove expired documents with a delete event. The archive leaves them out.
pub const EXPIRY_TRANSACTIONS: i64 = 0x6d40_0000 << 32;

/// What change streams make of the events of one of the proxy's own transactions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Events {
    /// They are left out, since no client can see a change.
    Hidden,
    /// They show as those of a write outside any transaction, which is what the client has sent.
    Shown,
    /// They show as the deletes of a TTL index.
    Expiry,
}

impl Events {
    /// Where the numbers of such transactions start. Numbers must rise within a session, so each kind has its own.
    pub fn first_number(self) -> i64 {
        match self {
            Events::Hidden => OWN_TRANSACTIONS,
            Events::Shown => SHOWN_TRANSACTIONS,
            Events::Expiry => EXPIRY_TRANSACTIONS,
        }
    }
}
