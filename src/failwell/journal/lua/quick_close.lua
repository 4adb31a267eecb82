-- A step's first attempt has ended, and the run goes on. `other` is the token of its one child.
-- ARGV[10] to [12] are Celery's result, if it is to be stored too: key, value and lifetime.

local child, child_row, counter = ARGV[7], ARGV[8], ARGV[9]
local status, owner, nonce = (token or ''):match('^0|(%a+)|([^|]*)|([^|]*)|$')
if owner ~= holder or (status ~= 'held' and status ~= 'ending') then return nil end
local opens = child ~= '' and not other
open = opens and open + 0 or open - 1
local saved = try('HSTRLEN', SAVED, 'm:' .. name)
if open < 1 or type(saved) ~= 'number' then return nil end

if ARGV[10] then
  local expiry = ARGV[12] == '0' and {} or {'EX', ARGV[12]}
  if not redis.call('SET', ARGV[10], ARGV[11], 'NX', unpack(expiry)) then return -1 end
  redis.call('PUBLISH', ARGV[10], ARGV[11])
end
-- A damaged index or counter is left for the general scripts to mend.
try('SREM', HELD, id .. '\31' .. name)
try('HINCRBY', P .. 'counters', counter, '1')
if saved > 0 then
  try('HDEL', SAVED, 'm:' .. name)
  saved_grown = saved_grown - cost(saved)
end

local closed = '0|closed|' .. holder .. '|' .. nonce .. '|'
local writes = opens and {ARGV[6], '0|queued|||', 'a:' .. child .. ':0', child_row} or {}
grown = grown + cost(#closed) + (opens and cost(#writes[2]) + cost(#child_row) or 0)
book = BOOK:format(open, version + 1, care, grown, saved_grown)
redis.call(
  'HSET', KEY, 'book', book, 'updated', ('%d'):format(now), TOKEN, closed, ROW, row, unpack(writes))
return 0
